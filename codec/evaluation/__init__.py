"""Scores of a model on audio."""
