"""Saying how much work a run is, and how long it will take."""

import time
from collections.abc import Callable, Iterable

import numpy as np

from codec.config.run import RunConfig

_TIMED_STEPS, _TIMED_SECONDS = 30, 20
"""The pace is known after this many steps or seconds, whichever comes first."""
_FEWEST_STEPS = 3
"""Their median leaves out a wait for a save or a validation."""
_DAY = 86400
_LONG_SECONDS = 3 * _DAY
_UNITS = {"years": 365.25 * _DAY, "months": 30.44 * _DAY, "days": _DAY, "hours": 3600, "minutes": 60}


def describe_work(config: RunConfig, corpus_seconds: float) -> str:
    train, clip = config.train, config.data.clip_seconds
    passes = train.steps * train.batch_size * clip / corpus_seconds
    return (
        f"Plan: {train.steps:,} steps of {train.batch_size:,} clips of {clip:g} s, at a learning rate of "
        f"{config.optimizer.learning_rate:g}. That is {passes:,.{0 if passes >= 10 else 2}f} passes over the corpus."
    )


class Forecast:
    """Times the first steps of each of a run's programs, and says how long the rest will take."""

    def __init__(
        self, config: RunConfig, on_a_cpu: bool, say: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config, self._on_a_cpu, self._say, self._clock = config, on_a_cpu, say, clock
        self.begin(1, ())

    def begin(self, step: int, phases: Iterable[int]) -> None:
        """Call it when a program has been compiled for `step`. `phases` are the first steps of all programs."""
        self._begin = step
        self._next_phase = min((first for first in phases if first > step), default=None)
        self._times: list[float] = []
        self._said = False

    def after(self, step: int) -> None:
        """Call it when `step` is done."""
        if step < self._begin or self._said:
            return
        self._times.append(self._clock())
        seconds = np.diff(self._times)
        if len(seconds) < _FEWEST_STEPS or (len(seconds) < _TIMED_STEPS and seconds.sum() < _TIMED_SECONDS):
            return
        self._said = True
        pace, left = float(np.median(seconds)), self._config.train.steps - step
        if left * pace < _TIMED_SECONDS:
            return
        advice = self._advice(pace) if left * pace > _LONG_SECONDS else ""
        forecast = f"At {pace:.3g} s a step, the other {left:,} steps will take about {_in_words(left * pace)}."
        if self._next_phase:
            forecast += f" Expect more: from step {self._next_phase:,} on, a step does more work."
        self._say(forecast + advice)

    def _advice(self, pace: float) -> str:
        steps = int(float(f"{max(1, _DAY / pace):.1g}"))
        hardware = "a GPU or a TPU" if self._on_a_cpu else "more accelerators"
        return (
            f" For about a day, add train.steps={steps}. For faster steps, lower train.batch_size (now "
            f"{self._config.train.batch_size}) or data.clip_seconds (now {self._config.data.clip_seconds:g}), or use "
            f"{hardware}."
        )


def _in_words(seconds: float) -> str:
    unit = next((name for name, length in _UNITS.items() if seconds >= 2 * length), "seconds")
    return f"{seconds / _UNITS.get(unit, 1):,.0f} {unit}"
