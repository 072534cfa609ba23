"""What is compared for each codec, and the weights and audio that both sides read."""

import json
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import soundfile

import codec
from codec.config import resolve, resolve_model
from codec.config.resolve import read_values
from codec.families.mimi import moshi
from codec.formats import native, transformers
from codec.training.codec import new_decoder
from codec.training.codec.phases import Phase
from codec.training.codec.step import Step
from codec.training.layout import meshes
from parallel.pipeline import flops
from parallel.runtime import gpus
from tests.support.cases import random_model, real_audio

ON_A_CPU = gpus.only_cpu_expected()
BATCH, PRECISIONS = (4, ["float32"]) if ON_A_CPU else (32, ["float32", "bfloat16"])
CODED = ["1x10", "8x5" if ON_A_CPU else "32x10"]
"""The clips that EnCodec codes together, and their seconds."""
POOLED = "16x4"
"""The streams in Mimi's pool, and their seconds."""
OWN_DECODER = "own decoder"
OUR_STREAMS = ("one stream", OWN_DECODER)
"""Peers that are our own plain stream, which takes the case's clips one after another."""
DIRECTIONS = ("encode", "decode")
Work = dict[str, float]
"""The operations of each case."""


class Suite(NamedTuple):
    """The cases of one codec. A case's words are the name of a worker's function and its arguments."""

    prefix: str
    """What stands before these cases in the report."""
    peers: Mapping[str, Sequence[str]]
    """The tools that run each case beside us."""
    their_worker: str
    prepare: Callable[[Path, str], Work]
    """Writes what the workers read into a folder, given the Python that has PyTorch."""
    rounds: int


def shape_in(case: str) -> tuple[int, int]:
    """The number of clips in a case, and their seconds."""
    rows, seconds = next(word for word in case.split() if word[0].isdigit()).split("x")
    return int(rows), int(seconds)


def _export(model: codec.Model, folder: Path) -> None:
    native.save(model, folder / "native")
    transformers.write(model, folder / "transformers")


def _export_to_onnx(model: codec.Model, codebooks: int, folder: Path) -> None:
    """An exported encoder searches all the codebooks on offer, so it gets only those that the other sides search."""
    from codec.formats import onnx

    onnx.write(codec.Model(model.config.with_codebook_counts([codebooks]), model.variables), folder / "onnx")


def _coding_work(model: codec.Model, folder: Path, shape: str) -> Work:
    audio, codes = (np.load(folder / f"{name}-{shape}.npy").mT for name in ("audio", "codes"))
    calls = {
        "encode": (partial(model.module.apply, method="encode", bandwidth=model.config.kbps(codes.shape[2])), audio),
        "decode": (partial(model.module.apply, method="decode"), codes),
    }
    work = {name: flops.count(jax.make_jaxpr(call)(model.variables, given)) for name, (call, given) in calls.items()}
    return {f"{stream}{name} {shape}": count for name, count in work.items() for stream in ("", "stream ")}


def prepare_pytorchs_encodec(folder: Path, python: str, batch: int) -> None:
    """Writes the audio, the config and random weights that the cases in `theirs` read."""
    config = resolve("encodec_24khz")
    for shape in {*CODED, f"{batch}x1"}:
        rows, seconds = shape_in(shape)
        np.save(folder / f"audio-{shape}.npy", real_audio(config.model, 24000 * seconds, rows))
    counts = [config.model.codebooks_at(bandwidth) for bandwidth in config.model.bandwidths]
    plain = config.model_dump() | {"codebooks_in_use": config.model.codebooks_at(6), "codebook_counts": counts}
    plain["model"] |= {"decoder_network": dict(plain["model"]), "frame_rate": config.model.frame_rate}
    (folder / "config.json").write_text(json.dumps(plain))
    subprocess.run([python, "-m", "benchmarks.versus.theirs", folder, "prepare"], check=True)


def _prepare_encodec(folder: Path, python: str) -> Work:
    config = resolve(
        "encodec_24khz", [f"train.batch_size={BATCH}", "mesh.data=1", "model.codebooks=8", "model.bandwidths=[6]"]
    )
    prepare_pytorchs_encodec(folder, python, BATCH)
    clips = {shape: np.load(folder / f"audio-{shape}.npy") for shape in CODED}
    soundfile.write(folder / "in.wav", clips["1x10"][0, 0], 24000)
    _export(model := codec.load(folder / "weights.safetensors", "encodec_24khz"), folder)
    if "onnxruntime" in _CODING_PEERS:
        _export_to_onnx(model, config.model.codebooks, folder)
    step = flops.count(Step(config, meshes.mesh_for(config), Phase.ADVERSARIAL).traced.jaxpr)
    work = {f"train {BATCH}x1 {precision}": step for precision in PRECISIONS}
    for shape in CODED:
        np.save(folder / f"codes-{shape}.npy", model.encode(clips[shape], 6).codes)
        work |= _coding_work(model, folder, shape)
    return work


def _prepare_family(preset: str, maker: str, shape: str, folder: Path, python: str) -> Work:
    """The audio is of whole frames, since the tools differ in how they pad."""
    config, (rows, seconds) = resolve_model(preset), shape_in(shape)
    samples = config.frames(seconds * config.sample_rate) * config.hop
    np.save(folder / f"audio-{shape}.npy", real_audio(config, samples, rows))
    subprocess.run([python, "-m", "benchmarks.versus.their_families", folder, "prepare", maker, shape], check=True)
    _export(model := codec.load(next(folder.glob("weights*"))), folder)
    return _coding_work(model, folder, shape)


def _prepare_mimi(folder: Path, python: str) -> Work:
    """The pool's streams are parts of the one clip, and the light decoder has random weights."""
    work, (rows, seconds) = _prepare_family("mimi", "moshi", "1x10", folder, python), shape_in(POOLED)
    model = codec.load(folder / "native")
    moshi.write(model, folder / "released.safetensors")
    frames = model.config.frames(seconds * model.sample_rate)
    for name, steps in (("audio", model.config.hop), ("codes", 1)):
        clip = np.load(folder / f"{name}-1x10.npy")[0]
        np.save(folder / f"{name}-{POOLED}.npy", [clip[:, row * steps :][:, : frames * steps] for row in range(rows)])
    light = new_decoder.architecture("Mimi", model.config, read_values("light_decoder")["model"])
    native.save(light_model := random_model(light), folder / "light")
    work["light decode 1x10"] = _coding_work(light_model, folder, "1x10")["decode 1x10"]
    return work | {f"pool {case}": count for case, count in _coding_work(model, folder, POOLED).items()}


def _prepare_spectral(folder: Path, python: str) -> Work:
    model = random_model(resolve_model("speech"))
    np.save(folder / "audio-1x10.npy", audio := real_audio(model.config, 10 * model.sample_rate))
    np.save(folder / "codes-1x10.npy", model.encode(audio).codes)
    native.save(model, folder / "native")
    return _coding_work(model, folder, "1x10")


def _family(name: str, preset: str, maker: str, shape: str) -> Suite:
    """These models are slow enough for fewer rounds."""
    peers = {f"{direction} {shape}": [maker, "transformers"] for direction in DIRECTIONS}
    return Suite(f"{name} ", peers, "their_families", partial(_prepare_family, preset, maker, shape), rounds=5)


_CODING_PEERS = ["encodec", "transformers", *(["onnxruntime"] if ON_A_CPU else [])]
_ENCODEC_PEERS = {
    **{f"train {BATCH}x1 {precision}": ["AudioCraft"] for precision in PRECISIONS},
    **{f"{direction} {shape}": _CODING_PEERS for shape in CODED for direction in DIRECTIONS},
    **{f"stream {direction} 1x10": [] for direction in DIRECTIONS},
}
_MIMI_PEERS = {
    **{f"{direction} 1x10": ["moshi", "transformers"] for direction in DIRECTIONS},
    **{f"stream {direction} 1x10": ["moshi", *(["rustymimi"] if ON_A_CPU else [])] for direction in DIRECTIONS},
    **{f"pool {direction} {POOLED}": ["one stream", "moshi"] for direction in DIRECTIONS},
    "light decode 1x10": [OWN_DECODER],
}
ENCODEC = Suite("", _ENCODEC_PEERS, "theirs", _prepare_encodec, rounds=10)
SUITES = [
    ENCODEC,
    _family("dac", "dac_44khz", "descript", "1x2" if ON_A_CPU else "1x10"),
    Suite("mimi ", _MIMI_PEERS, "their_families", _prepare_mimi, rounds=5),
    Suite("spectral ", {f"stream {direction} 1x10": [] for direction in DIRECTIONS}, "", _prepare_spectral, rounds=7),
]
