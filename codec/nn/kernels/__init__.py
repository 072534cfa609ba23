"""Computations that have a faster form on some kind of hardware."""
