"""Coding with onnxruntime on a CPU, on this package's own export."""

import os
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.versus.worker import Call, serve


def _call(graph: Path, name: str, value: np.ndarray) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))  # By itself it leaves out hyperthreads.
    session = onnxruntime.InferenceSession(graph, options)
    return lambda: session.run(None, {name: value})[0]


def encode(folder: Path, shape: str) -> Call:
    return _call(folder / "onnx/encoder.onnx", "audio", np.load(folder / f"audio-{shape}.npy"))


def decode(folder: Path, shape: str) -> Call:
    return _call(folder / "onnx/decoder.onnx", "codes", np.load(folder / f"codes-{shape}.npy").astype(np.int64))


if __name__ == "__main__":
    serve({"encode": encode, "decode": decode}, lambda: None)
