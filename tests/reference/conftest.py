import importlib.util

# Only `make test-reference` installs PyTorch.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]
