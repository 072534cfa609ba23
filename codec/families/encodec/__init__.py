"""EnCodec, and its checkpoints in Meta's packages and in transformers."""
