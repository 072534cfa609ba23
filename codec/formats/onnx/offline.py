"""The graphs for whole recordings, with the loudness scale and the segments of a model that has them."""

import numpy as np

from codec.config import ModelConfig
from codec.formats.onnx import inputs
from codec.formats.onnx.graph import Graph, Value
from codec.formats.onnx.networks import Networks


def encoder(networks: Networks) -> Graph:
    graph, config = Graph("encoder"), networks.config
    audio = inputs.audio(graph, config)
    codes, *scales = _encode_segments(networks, audio) if config.segment_length else _encode(networks, audio)
    graph.output("codes", codes, np.int64, ["batch", networks.codebooks, "frames"])
    if config.loudness_scale:
        graph.output("scales", scales[0], np.float32, ["batch", "segments"])
    if config.segment_length:
        graph.output("length", graph.vector(audio.size(2)), np.int64, [1])
    return graph


def decoder(networks: Networks) -> Graph:
    graph, config = Graph("decoder"), networks.config
    codes, scales = inputs.codes(graph, config), None
    if config.loudness_scale:
        scales = graph.input("scales", np.float32, ["batch", "segments" if config.segment_length else 1])
    if config.segment_length:
        audio = _decode_segments(networks, codes, scales, graph.input("length", np.int64, [1]).take(0))
    else:
        audio = networks.decode(codes)
        audio = audio if scales is None else audio * scales.with_axis(2)
    graph.output("audio", audio, np.float32, ["batch", config.channels, "samples"])
    return graph


def _encode(networks: Networks, audio: Value) -> list[Value]:
    """One segment's codes, and its [batch, 1] scale if the model has one. The scale is that of `nn.loudness`."""
    if not networks.config.loudness_scale:
        return [networks.encode(audio)]
    wide = audio.cast(np.float64)
    mix, channel = ((x * x).mean(2).mean(1).cast(np.float32) for x in (wide.mean(1), wide))
    scale = (mix * 16.0 < channel).op("Where", channel, mix).op("Sqrt") + 1e-8
    return [networks.encode(audio / scale), scale.reshape(0, 1)]


class _Segments:
    """Where the segments of a recording of `length` samples lie, as in `bitstream.encoded`."""

    def __init__(self, config: ModelConfig, length: Value) -> None:
        assert config.segment_length and config.segment_stride
        self.size, self.stride = config.segment_length, config.segment_stride
        self.most_frames = config.frames(self.size)
        self.count = length.divided_up(self.stride)
        self.starts = length.graph.range(0, self.count) * self.stride
        self.frames = (length - self.starts).op("Min", self.size).divided_up(config.hop)


def _encode_segments(networks: Networks, audio: Value) -> list[Value]:
    graph, segments = audio.graph, _Segments(networks.config, audio.size(2))

    def encode_one(index: Value) -> list[Value]:
        start = segments.starts.take(index)
        codes, *scale = _encode(networks, audio.slice(2, start, start + segments.size))
        # A loop's results all have one shape.
        return [codes.padded(2, 0, -codes.size(2) + segments.most_frames), *scale]

    dtypes = [np.int64, np.float32] if networks.config.loudness_scale else [np.int64]
    padded, *scales = graph.each(segments.count, encode_one, dtypes)
    real = (graph.range(0, segments.most_frames) < segments.frames.with_axis(1)).reshape(-1)
    codes = padded.transpose(1, 2, 0, 3).reshape(0, 0, -1).op("Compress", real, axis=2)
    return [codes, *(scale.transpose(1, 0, 2).reshape(0, -1) for scale in scales)]


def _decode_segments(networks: Networks, codes: Value, scales: Value | None, length: Value) -> Value:
    graph, config = codes.graph, networks.config
    segments = _Segments(config, length)
    stride, ends = segments.stride, segments.frames.op("CumSum", 0)
    fits = segments.frames.op("ReduceSum", keepdims=0).op("Equal", codes.size(2))
    if scales is not None:
        fits &= scales.size(1).op("Equal", segments.count)
    codes = graph.checked(codes, np.int64, fits, "length must be that of the audio which gave these codes and scales")
    spanned = -(-segments.most_frames * config.hop // stride)
    first_size = segments.frames.take(0) * config.hop
    ramp = graph.range(1, first_size + 1)
    triangle = ramp.op("Min", first_size + 1 - ramp).cast(np.float32)

    def decode_one(index: Value) -> list[Value]:
        end = ends.take(index)
        audio = networks.decode(codes.slice(2, end - segments.frames.take(index), end))
        if scales is not None:
            audio *= scales.take(index, axis=1).reshape(-1, 1, 1)
        weights = triangle.slice(0, 0, audio.size(2)).reshape(1, 1, -1)
        return [x.padded(2, 0, -audio.size(2) + spanned * stride) for x in (audio * weights, weights)]

    def overlap_added(stacked: Value) -> Value:
        """From [segments, batch, channels, spanned * stride] to [batch, channels, length]."""
        rows = stacked.transpose(1, 2, 0, 3)
        parts = [rows.slice(3, shift * stride, (shift + 1) * stride).reshape(0, 0, -1) for shift in range(spanned)]
        shifted = [part.padded(2, shift * stride, 0).slice(2, 0, length) for shift, part in enumerate(parts)]
        return graph.op("Sum", *shifted)

    weighted, weights = graph.each(segments.count, decode_one, [np.float32, np.float32])
    return overlap_added(weighted) / overlap_added(weights)
