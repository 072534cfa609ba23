"""`codec train`, runnable from a checkout."""

import sys

from codec.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
