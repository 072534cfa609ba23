"""Computations that have a faster implementation on some kind of hardware."""
