"""Quantizers, which turn latent vectors into codes."""
