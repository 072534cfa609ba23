"""One recording in or out: decoding, resampling and writing."""
