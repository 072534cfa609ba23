"""A corpus as code arrays: a `.npy` file for each recording, and an index."""
