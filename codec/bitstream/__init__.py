"""Codes as bytes: `.ecdc` files, and entropy coding with its language model."""
