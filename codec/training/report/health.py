"""Signs that a run is going wrong."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

from codec.config import Config
from codec.data import corpus
from codec.data.clips import ClipSampler
from codec.data.unreadable import Unreadable
from codec.errors import CodecError
from codec.losses import adversarial
from codec.training.layout.mesh_step import Clips

MAX_SKIPPED_IN_A_ROW = 50
COLLAPSED_SHARE = 0.1
PATIENCE_STEPS, AVERAGED_STEPS = 2000, 200
"""How long discriminators may take to leave chance, and over how many steps their loss is then averaged."""
GUESSING_SHARE = 0.99
"""Discriminators whose loss is above this share of the loss at chance tell next to nothing apart."""
ALARMING_STEPS, ALARMING_FACTOR = 4, 2
TIMED_STEPS = range(11, 51)
"""Counted from a command's first step. Before them, workers are starting or clips are left from the compilation."""
MAX_WAITING_SHARE = 0.2


class Health:
    def __init__(self, skipped: int, warn: Callable[[str], None]) -> None:
        self._skipped, self._in_a_row, self._warn = skipped, 0, warn
        self.alarmed = False
        """Set when the model should be validated without delay. Whoever starts that validation clears it."""

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        self._in_a_row = self._in_a_row + 1 if metrics["train/skipped"] > self._skipped else 0
        self._skipped = int(metrics["train/skipped"])
        if self._in_a_row == 1:
            self._warn(f"step {step} gave NaN or infinity and was skipped ({self._skipped} so far).")
        if self._in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise CodecError(
                f"The {self._in_a_row} steps up to {step} all gave NaN or infinity. Lower optimizer.learning_rate or "
                "check the data's scale, then run again: it resumes from the last checkpoint."
            )


class DiscriminatorHealth:
    """Warns once if the discriminators only guess. They then take much of each step's time, and teach nothing."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._warn, self._start = warn, config.discriminator.start_step or 1
        self._chance = adversarial.loss_at_chance(config.loss, config.discriminator.count)
        self._recent: deque[float] = deque(maxlen=AVERAGED_STEPS)
        self._decided = False

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._decided or "loss/discriminator" not in metrics:
            return
        self._recent.append(metrics["loss/discriminator"])
        if len(self._recent) < AVERAGED_STEPS:
            return
        loss, trained = statistics.fmean(self._recent), step - self._start + 1
        if loss < GUESSING_SHARE * self._chance:
            self._decided = True
        elif trained >= PATIENCE_STEPS:
            self._decided = True
            self._warn(
                f"the discriminators are still at chance after {trained:,} steps: their loss is {loss:.3f}, and "
                f"guessing gives {self._chance:g}. They cost time and teach the codec little. Make them larger, change "
                'optimizer.discriminator_learning_rate, or add "discriminator.extra=[{kind: magnitude}]", which '
                "learns sooner."
            )


class CodecHealth(Health):
    def __init__(self, config: Config, skipped: int, warn: Callable[[str], None]) -> None:
        super().__init__(skipped, warn)
        self._size, self._collapsed = config.model.codebook_size, False
        # Until then the usage mostly reflects k-means, whose later stages see few distinct residuals.
        self._settled = round(2 / (1 - config.quantizer.decay))
        self._discriminators = DiscriminatorHealth(config, warn)

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        super().check(step, metrics)
        self._discriminators.check(step, metrics)
        perplexity = metrics.get("codebook/lowest_perplexity", self._size)  # Not every quantizer reports it.
        if perplexity < COLLAPSED_SHARE * self._size and not self._collapsed and step >= self._settled:
            self._collapsed = True
            self._warn(
                f"a codebook has collapsed at step {step}: its perplexity is {perplexity:.1f} of {self._size} codes. "
                "If it stays so, lower optimizer.learning_rate, look for silence in the data, or raise "
                "quantizer.replace_below if the quantizer replaces codes."
            )
        self._collapsed &= perplexity < 2 * COLLAPSED_SHARE * self._size


class FineTuneHealth(CodecHealth):
    """Asks for a validation when several steps in a row are much worse than the first, in their loss or their codes.

    Hard or silent clips can do that too, so only the validation can tell whether the model has collapsed.
    """

    def __init__(self, config: Config, skipped: int, warn: Callable[[str], None]) -> None:
        super().__init__(config, skipped, warn)
        self._usual: np.ndarray | None = None
        self._recent: deque[np.ndarray] = deque(maxlen=ALARMING_STEPS)

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        super().check(step, metrics)
        badness = np.array([metrics["loss/mel"], 1 / metrics.get("codebook/lowest_usage", 1)])
        self._recent.append(badness)
        if self._usual is None:
            self._usual = badness
        elif (np.min(self._recent, 0) > ALARMING_FACTOR * self._usual).any():
            self.alarmed = True
            self._usual = np.maximum(self._usual, np.min(self._recent, 0))  # So that a false alarm does not recur.


class DataHealth:
    """Warns of recordings that fail during the run, each time that their number has doubled, and at the end."""

    def __init__(self, unreadable: Unreadable, warn: Callable[[str], None]) -> None:
        self._unreadable, self._warn, self._reported = unreadable, warn, 0

    def check(self) -> None:
        if len(self._unreadable) >= 2 * self._reported:
            self.close()

    def close(self) -> None:
        if len(self._unreadable) > self._reported:
            reasons = self._unreadable.reasons
            self._warn(f"so far, training has wholly or partly {corpus.omissions(reasons)}")
            self._reported = len(reasons)


class PaceHealth:
    """Times some early steps, and warns once if they spend much of their time waiting for clips."""

    def __init__(
        self, sampler: ClipSampler, warn: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._sampler, self._warn, self._clock = sampler, warn, clock
        self._step = self._clips = 0
        self._waited = self._arrived_at = 0.0
        self._computing: list[float] = []

    def watch(self, batches: Iterator[Clips]) -> Iterator[Clips]:
        """The same batches. Each is for one step, which `check` must follow."""
        asked_at = self._clock()
        for batch in batches:
            self._step += 1
            self._arrived_at = self._clock()
            if self._step in TIMED_STEPS:
                self._waited += self._arrived_at - asked_at
                self._clips += len(jax.tree.leaves(batch)[0])
            yield batch
            asked_at = self._clock()

    def check(self, result: object) -> None:
        """Call this when a step has been started, with arrays that it computes.

        A timed step is waited for. It would otherwise run during the wait for the next batch, which would hide both
        how long it takes and whether the devices were idle.
        """
        if self._step not in TIMED_STEPS:
            return
        jax.block_until_ready(result)
        self._computing.append(self._clock() - self._arrived_at)
        seconds = self._waited + sum(self._computing)
        if self._step == TIMED_STEPS[-1] and self._waited > MAX_WAITING_SHARE * seconds:
            could_take = self._clips / len(TIMED_STEPS) / statistics.median(self._computing)
            self._warn(
                f"the steps wait {self._waited / seconds:.0%} of their time for audio. The source gives "
                f"{self._clips / seconds:,.0f} clips a second, and this process's devices could take "
                f"{could_take:,.0f}. {self._advice()}"
            )

    def _advice(self) -> str:
        if self._sampler.has_arrays:
            return "Only threads can read a program's arrays. Raise data.threads, or give the audio as files."
        return (
            f"Raise data.workers (now {self._sampler.workers}) and give the job a core for each, or run "
            "`codec prepare SOURCE OUTDIR` once and train on OUTDIR."
        )
