"""Families of codecs, and the Flax module that joins a family's layers and its quantizer."""
