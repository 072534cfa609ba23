"""`codec train --profile`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax

from codec.training.report.display import Display

STEPS, SKIPPED = 5, 2
"""The first steps compile and fill the loader's queue, so they are not typical."""


class Profiler:
    """Traces a few of `steps`. With an empty range it does nothing."""

    def __init__(self, folder: Path, steps: range, display: Display) -> None:
        self._folder, self._display, self._running = folder, display, False
        self._steps = steps[min(SKIPPED, len(steps) - 1) :][:STEPS]

    def step(self, number: int) -> AbstractContextManager:
        """The context in which to launch a step."""
        if number in self._steps and not self._running:
            jax.profiler.start_trace(self._folder)
            self._running = True
        return jax.profiler.StepTraceAnnotation("train", step_num=number)

    def after(self, number: int, result: Any) -> None:
        if self._running and number == self._steps[-1]:
            jax.block_until_ready(result)
            self.close()

    def close(self) -> None:
        if self._running:
            self._running = False
            jax.profiler.stop_trace()
            self._display.say(f"Traced from step {self._steps[0]}. To see it: xprof --logdir {self._folder}")
