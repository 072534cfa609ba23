"""Models on disk: our own folders, and other tools' checkpoints in and out."""
