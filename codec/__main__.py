from codec.cli import main

main()
