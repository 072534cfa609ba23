"""Coding as the audio or the codes arrive."""
