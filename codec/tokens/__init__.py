"""A corpus as tokens: coding it into a folder of arrays or of parquet shards, reading that, and decoding it."""
