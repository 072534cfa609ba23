"""The release. It has a file of its own, so that the package's modules need not import the package."""

__version__ = "0.2.0"
