"""Corpora packed into a few large files: WebDataset, parquet, Arrow and TFDS."""
