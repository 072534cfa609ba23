"""Models on disk: our own folders, and other tools' checkpoints in and out. `interface.py` says what a family adds."""
