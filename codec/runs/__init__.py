"""A training run on disk: its folder, its history, its checkpoints and the models that it keeps."""
