"""The graphs that take one chunk of a stream, with its state."""

import numpy as np

from codec.formats.onnx import inputs
from codec.formats.onnx.graph import Graph, Value
from codec.formats.onnx.networks import Networks
from codec.formats.onnx.stream_state import State


def encoder(networks: Networks, first_samples: int) -> State:
    """Returns the state, which holds the graph. A stream's first chunk needs at least `first_samples`."""
    graph, hop = Graph("encoder_stream"), networks.config.hop
    audio, state = inputs.audio(graph, networks.config), State(graph, hop)
    audio = _counted(audio, np.float32, state, first_samples, "samples")
    rule = f"only the last chunk of a stream may end within a frame of {hop} samples"
    audio = graph.checked(audio, np.float32, state.position % hop < 1, rule)
    graph.output("codes", networks.encode(audio, state), np.int64, ["batch", networks.codebooks, "frames"])
    state.add_outputs()
    return state


def decoder(networks: Networks, first_frames: int) -> State:
    """Returns the state, which holds the graph. A stream's first chunk needs at least `first_frames`."""
    graph = Graph("decoder_stream")
    codes, state = inputs.codes(graph, networks.config), State(graph, 1)
    audio = networks.decode(_counted(codes, np.int64, state, first_frames, "frames"), state)
    graph.output("audio", audio, np.float32, ["batch", networks.config.channels, "samples"])
    state.add_outputs()
    return state


def _counted(chunk: Value, dtype: type, state: State, first: int, unit: str) -> Value:
    """Add the chunk to the stream's position, and refuse a first one that is too short."""
    position = state.position + chunk.size(2)
    state.write("position", chunk.graph.vector(position))
    rule = f"the first chunk of a stream must have at least {first} {unit}"
    return chunk.graph.checked(chunk, dtype, position >= first, rule)
