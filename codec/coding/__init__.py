"""The loaded model, and what it does with audio."""
