"""Discriminators, which tell decoded audio from original audio."""
