"""This package beside the PyTorch tools: `make bench`."""
