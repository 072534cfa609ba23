"""A chain of blocks over data shards, pipeline stages and microbatches."""
