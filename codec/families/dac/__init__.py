"""The Descript Audio Codec, and its checkpoints in its own package and in transformers."""
