"""Mimi, and its checkpoints in the moshi package and in transformers."""
