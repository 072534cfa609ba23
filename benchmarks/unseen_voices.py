"""Scores of a run on 20 clips of voices that it never heard, at its last step and at step 0.

    python benchmarks/unseen_voices.py runs/demo FOLDER...

Give it the folders of Debian's festvox-ru, fillets-ng-data-cs and fillets-ng-data-nl packages.
"""

import sys
from pathlib import Path

import numpy as np
from pystoi import stoi

import codec
from codec.config import resolve
from codec.data import sources
from codec.evaluation.metrics import mel_distance, si_snr
from codec.training import state
from codec.training.display import Display
from codec.training.inputs import Inputs

CLIPS = 20


def main(run: str, *folders: str) -> None:
    config = resolve(Path(run) / "config.yaml")
    untrained = state.averaged_model(config, state.initial(config, Inputs(config, Display(quiet=True)).sampler))
    pools = [[item for item in sources.index(folder).recordings if 3 <= item.seconds <= 12] for folder in folders]
    random = np.random.default_rng(0)
    paths = [random.choice([item.path for item in pools[index % len(pools)]]) for index in range(CLIPS)]
    clips = [codec.read_audio(path, config.model.sample_rate, 1) for path in paths]
    for name, model in (("step 0", untrained), ("trained", codec.load(run))):
        rate, bandwidth = model.sample_rate, model.bandwidths[-1]
        pairs = zip(clips, model.decode(model.encode(clips, bandwidth)), strict=True)
        scores = np.mean([(stoi(a[0], b[0], rate), si_snr(a, b), mel_distance(a, b, rate)) for a, b in pairs], axis=0)
        print("{}, {:g} kbps: STOI {:.3f}, SI-SNR {:.2f} dB, mel distance {:.3f}".format(name, bandwidth, *scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
