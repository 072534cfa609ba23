"""The graphs' main inputs, with the checks that their declared shapes cannot make."""

import numpy as np

from codec.config import ModelConfig
from codec.formats.onnx.graph import Graph, Value


def audio(graph: Graph, config: ModelConfig) -> Value:
    x = graph.input("audio", np.float32, ["batch", config.channels, "samples"])
    return graph.checked(x, np.float32, x.op("Size") >= 1, "the audio must hold at least one sample")


def codes(graph: Graph, config: ModelConfig) -> Value:
    """Unchecked, a code outside its codebook would be read from the next one."""
    x = graph.input("codes", np.int64, ["batch", "codebooks", "frames"])
    fits = (x.op("Size") >= 1) & (x.size(1) < config.codebooks + 1)
    x = graph.checked(x, np.int64, fits, f"codes must have 1 to {config.codebooks} codebooks and at least one frame")
    inside = (x.op("ReduceMin", keepdims=0) >= 0) & (x.op("ReduceMax", keepdims=0) < config.codebook_size)
    return graph.checked(x, np.int64, inside, f"codes must lie between 0 and {config.codebook_size - 1}")
