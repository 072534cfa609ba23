"""The ONNX export: a folder of graphs, and a description of them in JSON."""

import json
from pathlib import Path
from typing import Any, Protocol

from codec import files
from codec.errors import CodecError
from codec.formats.interface import Storable, Writer
from codec.formats.onnx import offline, streams
from codec.formats.onnx.graph import Graph
from codec.formats.onnx.networks import Networks

FORMAT = "encodec-jax-onnx"
DESCRIPTION = "codec.json"
_USAGE = """import onnxruntime

# `audio` is float32 [batch, channels, samples]. codec.json lists the bitrates and describes any streaming graphs.
encoder, decoder = (onnxruntime.InferenceSession(f"{name}.onnx") for name in ("encoder", "decoder"))
inputs = [value.name for value in decoder.get_inputs()]
encoded = dict(zip([value.name for value in encoder.get_outputs()], encoder.run(None, {"audio": audio})))
decoded = decoder.run(["audio"], {name: encoded[name] for name in inputs})[0]"""


class Exportable(Storable, Protocol):
    """The streaming graphs take their delays from the model's own streams."""

    def encoder_stream(self) -> Any: ...

    def decoder_stream(self) -> Any: ...


def write(model: Exportable, folder: Path) -> None:
    networks = Networks(model.config, model.variables)
    graphs = [offline.encoder(networks), offline.decoder(networks)]
    stream_graphs, stream_description = _streams(model, networks)
    description = _description(model, networks.codebooks) | {"streams": stream_description}
    with files.new_folder(folder) as draft:
        for graph in (*graphs, *stream_graphs):
            (draft / f"{graph.name}.onnx").write_bytes(graph.serialized({"fingerprint": str(model.fingerprint)}))
        (draft / DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n")


def _description(model: Storable, codebooks: int) -> dict[str, Any]:
    config = model.config
    counts = {bandwidth: config.codebooks_at(bandwidth) for bandwidth in config.bandwidths}
    return {
        "format": FORMAT,
        # A reader of version 1 knows one sample rate, and would play a higher one too slowly.
        "version": 1 if config.output_rate == config.sample_rate else 2,
        "family": config.family,
        "fingerprint": str(model.fingerprint),
        "sample_rate": config.sample_rate,
        "channels": config.channels,
        "hop": config.hop,
        "output_rate": config.output_rate,
        "output_hop": config.output_hop,
        "codebooks": codebooks,
        "codebook_size": config.codebook_size,
        "bandwidths": [{"kbps": bandwidth, "codebooks": count} for bandwidth, count in counts.items()],
        "default_kbps": config.default_bandwidth,
        "loudness_scale": config.loudness_scale,
        "segment_length": config.segment_length,
        "segment_stride": config.segment_stride,
    }


def _streams(model: Exportable, networks: Networks) -> tuple[list[Graph], dict[str, Any] | None]:
    """The streaming pair and what the description says of it, or neither for a model that cannot stream."""
    try:
        encoding, decoding = model.encoder_stream(), model.decoder_stream()
    except CodecError:
        return [], None
    hop = model.config.hop
    first_samples, first_frames = encoding.startup_delay, decoding.startup_delay // hop
    encoder, decoder = streams.encoder(networks, first_samples), streams.decoder(networks, first_frames)
    return [encoder.graph, decoder.graph], {
        "delay": encoding.delay,
        "encoder": {"first_samples": first_samples, "final_zeros": encoding.delay - hop, "state": encoder.entries},
        "decoder": {"first_frames": first_frames, "state": decoder.entries},
    }


WRITER = Writer("onnx", write, library="onnx", usage=_USAGE)
