"""Training a language model, as a task for the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from codec.bitstream import language, predictor
from codec.bitstream.encoded import split_codes
from codec.config.language import LanguageRun
from codec.errors import CodecError
from codec.formats import folders, native
from codec.inference.model import Model
from codec.module import apply_quantizer
from codec.runs.folder import VALIDATION, Run
from codec.training import validation
from codec.training.inputs import Inputs
from codec.training.language import state as states
from codec.training.language.scores import bits_a_code
from codec.training.language.state import LanguageState
from codec.training.language.step import LanguageStep, chain
from codec.training.layout import memory, meshes
from codec.training.report.display import Display
from codec.training.task import Task


@dataclass(frozen=True)
class LanguageTask(Task[LanguageState]):
    config: LanguageRun
    codec: Model
    home: Path
    """The native model folder that gets the result. It is made if there is none."""
    name: str
    """What `-m` calls the codec, once it has the result."""
    _segments: list[np.ndarray] = field(default_factory=list, init=False, compare=False)
    """The codes of the validation clips, from the first validation on. The codec does not change."""
    fixed_keys = ("model.", "lm.", "books", "optimizer.name")

    @property
    def phases(self) -> dict[int, str]:
        return {1: "a language model over the codec's codes"}

    def introduce(self, display: Display) -> None:
        model, weights = self.config.model, sum(leaf.size for leaf in jax.tree.leaves(self.shapes().params))
        display.say(f"Audio: {model.describe_audio()}, at {model.describe_bandwidths()} kbps.")
        display.say(f"Language model: {weights:,} parameters ({2 * weights / 1e6:.1f} MB in integers).")

    def needs(self) -> list[memory.Need]:
        return memory.of_state_and_batch(self.config, self.shapes(), "lm.width or lm.embedding")

    def mesh(self) -> Mesh:
        return meshes.checked_mesh(self.config, [(chain(self.config), self.config.mesh.cuts)])

    def shapes(self) -> LanguageState:
        return states.shapes(self.config)

    def begin(self, inputs: Inputs, display: Display) -> LanguageState:
        return states.initial(self.config, apply_quantizer(self.config.model, self.codec.variables, "embeddings"))

    def step(self, mesh: Mesh, number: int) -> LanguageStep:
        return LanguageStep(self.config, mesh, self.codec.variables)

    def validate(self, state: LanguageState, occasion: validation.Occasion) -> Callable[[], None]:
        model, segments, scores = self.config.model, [], {}
        if not self._segments:
            for _, batch in validation.encode_in_batches(self.codec, occasion.clips, occasion.check_stop):
                segments += [codes for encoded in batch.values() for codes in split_codes(model, encoded)]
            self._segments.extend(segments)
        for bandwidth in model.bandwidths:
            used = model.codebooks_at(bandwidth)
            cost = bits_a_code(self.config, state.params, self._segments, used, occasion.check_stop)
            scores[validation.key("bits", bandwidth)] = cost
        return partial(occasion.logs.scalars, VALIDATION, occasion.step, scores)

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
        validation.show(run, self.config.model, {"bits": f"bits a code (plain: {self.config.model.bits})"}, display)
        display.say(f"Use it with: codec compress INPUT --lm -m {self.name}")


def _in_integers(config: LanguageRun, params: Any) -> language.LanguageModel:
    return language.LanguageModel(config.lm, config.books, predictor.to_integers(params))
