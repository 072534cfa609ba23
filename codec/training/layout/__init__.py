"""Running a step on devices: the mesh, microbatches and memory."""
