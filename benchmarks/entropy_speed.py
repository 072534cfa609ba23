"""Whole `codec compress --lm` and `codec decompress` commands, for the 24 kHz model at 6 kbps.

    python -m benchmarks.entropy_speed

The weights are random, which costs the same. The priors fit the codes, so that the file is really entropy coded.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.whole_process import measure
from codec.bitstream import language, predictor
from codec.config import resolve
from codec.config.language import resolve_language
from codec.formats import native
from codec.module import apply_quantizer
from codec.training.language import state
from tests.support.cases import random_model, real_audio


def main(folder: Path) -> None:
    model = random_model(resolve("encodec_24khz").model)
    config, piece = (
        resolve_language(model.config, [], {"books": model.fingerprint.codebooks}),
        real_audio(model.config, 144_000)[0],
    )
    params = state.initial(config, apply_quantizer(model.config, model.variables, "embeddings")).params
    params["guesser"]["priors"] = np.log2(
        [np.bincount(row, minlength=1024) + 1 for row in model.encode(piece, 24).codes]
    )
    native.save(model, folder / "model")
    language.store(language.LanguageModel(config.lm, config.books, predictor.to_integers(params)), folder / "model")
    # The first round fills the compilation cache.
    for seconds, shown in ((60, False), (60, True), (300, True)):
        soundfile.write(folder / "in.wav", np.tile(piece[0], seconds // 6), model.sample_rate)
        for command in (["compress", folder / "in.wav", "--lm"], ["decompress", folder / "in.ecdc"]):
            found = measure([sys.executable, "-m", "codec", *command, "-m", folder / "model", "-f"])
            assert b'"lm":true' in (folder / "in.ecdc").read_bytes()
            speed, megabytes = seconds / found["seconds"], found["bytes"] / 1e6
            if shown:
                print(f"{command[0]} {seconds} s: {speed:.1f}x real time, {megabytes:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
