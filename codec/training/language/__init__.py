"""Training the language model that entropy codes a codec's codes."""
