"""Pretrained speech models of the wav2vec2 kind (wav2vec 2.0, HuBERT and WavLM), run in JAX."""
