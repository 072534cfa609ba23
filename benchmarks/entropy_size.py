"""What entropy coding saves on audio that neither the codec nor its language model has heard.

    python benchmarks/entropy_size.py RUN SOURCE...

RUN has been through `codec train-lm`. The fixed frequencies are counted on 2,000 s of the language model's own clips.
"""

import sys
from pathlib import Path

import numpy as np

import codec
from codec.config import validate
from codec.config.language import LanguageRun
from codec.config.resolve import read_values
from codec.data import sources
from codec.runs.checkpoints import Checkpoints
from codec.training.inputs import Inputs
from codec.training.language import state
from codec.training.language.scores import bits_a_code
from codec.training.report.display import Display

CLIPS = 2000


def main(run: Path, *unseen: str) -> None:
    model, config = codec.load(run), validate(LanguageRun, read_values(run / "lm" / "config.yaml"))
    _, trained = Checkpoints(run / "lm" / "checkpoints").read_newest(state.shapes(config))
    clips = Inputs(config, Display(quiet=True)).sampler.batch(1, range(CLIPS)).mT
    known = model.encode(clips, model.bandwidths[-1]).codes.swapaxes(0, 1)
    counts = np.stack([np.bincount(row.ravel(), minlength=config.model.codebook_size) + 0.5 for row in known])
    fixed = np.log2(counts.sum(1, keepdims=True) / counts)

    paths = [item.path for source in unseen for item in sources.index(source).recordings]
    recordings = [codec.read_audio(path, model.sample_rate, model.channels) for path in paths]
    print(f"{len(paths)} files, {sum(audio.shape[1] for audio in recordings) / model.sample_rate:.0f} s")
    codes = [item.codes.T for item in model.encode(recordings, model.bandwidths[-1])]
    for bandwidth in model.bandwidths:
        used = config.model.codebooks_at(bandwidth)
        bits = {"language model": bits_a_code(config, trained.params, codes, used)}
        bits["fixed frequencies"] = fixed[np.arange(used), np.concatenate(codes)[:, :used]].mean()
        plain, coded = (
            sum(len(model.compress(audio, bandwidth, lm=lm)) for audio in recordings) for lm in (False, True)
        )
        print(f"{bandwidth:g} kbps: files of {plain:,} and {coded:,} bytes, {1 - coded / plain:.1%} smaller")
        for name, value in bits.items():
            print(f"  {name}: {value:.4f} a code, {1 - value / config.model.bits:.1%} less")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
