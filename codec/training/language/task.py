"""Training a language model, as a task for the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from codec.bitstream import entropy, language, predictor
from codec.bitstream.encoded import split_codes
from codec.config.language import LanguageRun
from codec.data.audio import fit
from codec.errors import CodecError
from codec.families.module import apply_quantizer
from codec.formats import folders, native
from codec.inference.model import Model
from codec.runs.folder import VALIDATION, Run
from codec.training import layout, memory, validation
from codec.training.display import Display
from codec.training.health import Health
from codec.training.inputs import Inputs
from codec.training.language import state as states
from codec.training.language.state import LanguageState
from codec.training.language.step import LanguageStep, bits, chain
from codec.training.logs import Logs


@dataclass(frozen=True)
class LanguageTask:
    config: LanguageRun
    codec: Model
    home: Path
    """The native model folder that gets the result. It is made if there is none."""
    name: str
    """What `-m` calls the codec, once it has the result."""
    fixed_keys = ("model.", "lm.", "books", "optimizer.name")
    float64 = False

    @property
    def phases(self) -> dict[int, str]:
        return {1: "a language model over the codec's codes"}

    def introduce(self, display: Display) -> None:
        model, weights = self.config.model, sum(leaf.size for leaf in jax.tree.leaves(self.shapes().params))
        display.say(f"Audio: {model.describe_audio()}, at {model.describe_bandwidths()} kbps.")
        display.say(f"Language model: {weights:,} parameters ({2 * weights / 1e6:.1f} MB in integers).")

    def needs(self) -> list[memory.Need]:
        return memory.of_state_and_batch(self.config, self.shapes())

    def mesh(self) -> Mesh:
        return layout.checked_mesh(self.config, [([block.name for block in chain(self.config)], self.config.mesh.cuts)])

    def shapes(self) -> LanguageState:
        return states.shapes(self.config)

    def begin(self, inputs: Inputs, display: Display) -> LanguageState:
        return states.initial(self.config, apply_quantizer(self.config.model, self.codec.variables, "embeddings"))

    def step(self, mesh: Mesh, number: int) -> LanguageStep:
        return LanguageStep(self.config, mesh, self.codec.variables)

    def health(self, skipped: int, warn: Callable[[str], None]) -> Health:
        return Health(skipped, warn)

    def validate(self, state: LanguageState, clips: Sequence[np.ndarray], logs: Logs, number: int, run: Run) -> None:
        model, scores = self.config.model, {}
        encoded = self.codec.encode(list(clips), model.bandwidths[-1])
        segments = [codes for item in encoded for codes in split_codes(model, item)]
        for bandwidth in model.bandwidths:
            costs = bits_a_code(self.config, state.params, segments, model.codebooks_at(bandwidth))
            scores |= {validation.key(name, bandwidth): cost for name, cost in costs.items()}
        logs.scalars(VALIDATION, number, scores)

    def keeps(self, number: int) -> bool:
        return False

    def export(self, state: LanguageState, number: int, run: Run) -> None:
        """Store the language model if it is finished. The folder keeps every one that may have written a file."""
        self.codec.keep_in_run()
        if number >= self.config.train.steps:
            if not (self.home / "model.safetensors").exists():
                native.save(self.codec, self.home)
            language.store(_in_integers(self.config, state.params), self.home)

    def is_exported(self, state: LanguageState, number: int, run: Run) -> bool:
        stored = language.LanguageModels(folders.local(self.home).find)
        try:
            return stored.named(_in_integers(self.config, state.params).fingerprint) is not None
        except CodecError:
            return False

    def summarise(self, run: Run, display: Display) -> None:
        scores = {"bits": f"bits a code (plain: {self.config.model.bits})", "float_bits": "before rounding to integers"}
        validation.show(run, self.config.model, scores, display)
        display.say(f"Use it with: codec compress INPUT --lm -m {self.name}")


def bits_a_code(config: LanguageRun, params: Any, segments: Sequence[np.ndarray], used: int) -> dict[str, float]:
    """The mean cost of the first `used` codebooks of [frames, codebooks] segments, in integers and in floats."""
    integers, longest = _in_integers(config, params), max(map(len, segments))
    exact = sum(entropy.Coder(integers, used).bits(codes[:, :used]) for codes in segments)
    padded = (_float_bits(config, params, fit(codes, longest)[None], np.array([used])) for codes in segments)
    floats = sum(np.asarray(cost)[0, : len(codes), :used].sum() for cost, codes in zip(padded, segments, strict=True))
    count = used * sum(map(len, segments))
    return {"bits": exact / count, "float_bits": floats / count}


def _in_integers(config: LanguageRun, params: Any) -> language.LanguageModel:
    return language.LanguageModel(config.lm, config.books, predictor.to_integers(params))


@partial(jax.jit, static_argnums=0)
def _float_bits(config: LanguageRun, params: Any, codes: Any, used: Any) -> Any:
    summariser, guesser = states.networks(config)
    summary: Any = summariser.apply({"params": params["summariser"]}, codes, used)
    logits: Any = guesser.apply({"params": params["guesser"]}, *summary)
    return bits(logits, codes)
