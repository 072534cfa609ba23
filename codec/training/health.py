"""Signs that a run is going wrong."""

from collections.abc import Callable, Mapping

from codec.config import Config
from codec.data import corpus
from codec.data.unreadable import Unreadable
from codec.errors import CodecError

MAX_SKIPPED_IN_A_ROW = 50
COLLAPSED_SHARE = 0.1


class Health:
    def __init__(self, skipped: int, warn: Callable[[str], None]) -> None:
        self._skipped, self._in_a_row, self._warn = skipped, 0, warn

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


class CodecHealth(Health):
    def __init__(self, config: Config, skipped: int, warn: Callable[[str], None]) -> None:
        super().__init__(skipped, warn)
        self._size, self._collapsed = config.model.codebook_size, False
        # Until then the usage mostly reflects k-means, whose later stages see few distinct residuals.
        self._settled = round(2 / (1 - config.quantizer.decay))

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        super().check(step, metrics)
        perplexity = metrics.get("codebook/lowest_perplexity", self._size)  # Not every quantizer reports it.
        if perplexity < COLLAPSED_SHARE * self._size and not self._collapsed and step >= self._settled:
            self._collapsed = True
            self._warn(
                f"a codebook has collapsed at step {step}: its perplexity is {perplexity:.1f} of {self._size} codes. "
                "If it stays so, lower optimizer.learning_rate, look for silence in the data, or raise "
                "quantizer.replace_below if the quantizer replaces codes."
            )
        self._collapsed &= perplexity < 2 * COLLAPSED_SHARE * self._size


class DataHealth:
    """Warns of recordings that fail during the run, each time that their number has doubled, and at the end."""

    def __init__(self, unreadable: Unreadable, warn: Callable[[str], None]) -> None:
        self._unreadable, self._warn, self._told = unreadable, warn, 0

    def check(self) -> None:
        if len(self._unreadable) >= 2 * self._told:
            self.close()

    def close(self) -> None:
        if len(self._unreadable) > self._told:
            reasons = self._unreadable.reasons
            self._warn(f"while drawing clips, wholly or in part {corpus.omissions(reasons)}")
            self._told = len(reasons)
