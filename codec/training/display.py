"""What a run says on the terminal."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from codec.config import Config
from codec.files import read_rows
from codec.training import validation
from codec.training.logs import VALIDATION

_LINE_SECONDS = 20


class Display:
    """A progress bar on a terminal, and an occasional line in a file."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
        self._bar = Progress(
            MofNCompleteColumn(),
            BarColumn(),
            TimeRemainingColumn(),
            TextColumn("left  {task.description}"),
            console=self._console,
            speed_estimate_period=300,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._last_line = 0.0

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(f"Warning: {message}", style="yellow", soft_wrap=True)

    @contextmanager
    def steps(self, done: int, total: int) -> Iterator[None]:
        self._bar.add_task("", completed=done, total=total)
        self._bar.start()
        try:
            yield
        finally:
            self._bar.live.stop()

    def advance(self, step: int, metrics: Mapping[str, float]) -> None:
        task = self._bar.tasks[0]
        losses = "  ".join(f"{key[5:]} {value:.3g}" for key, value in metrics.items() if key.startswith("loss/"))
        self._bar.update(task.id, completed=step, description=f"mel loss {metrics['loss/mel']:.3g}")
        self._last_line = self._last_line or time.monotonic()
        if self._bar.disable and time.monotonic() - self._last_line > _LINE_SECONDS and task.time_remaining:
            self.say(f"step {step}/{task.total}, {timedelta(seconds=task.time_remaining)} left: {losses}")
            self._last_line = time.monotonic()

    def summary(self, config: Config, folder: Path) -> None:
        """Scores before and after, and where to listen."""
        rows, bandwidths = read_rows(folder / VALIDATION), config.model.bandwidths
        if rows:
            table = Table("kbps", "SI-SNR in dB (higher is better)", "mel distance (lower is better)", box=None)
            for bandwidth in bandwidths:
                keys = (validation.key(score, bandwidth) for score in ("si_snr", "mel_distance"))
                table.add_row(f"{bandwidth:g}", *(f"{_score(rows[0], key)} -> {_score(rows[-1], key)}" for key in keys))
            self.say(f"Validation scores, step {rows[0]['step']} -> step {rows[-1]['step']}:")
            self._console.print(table)
            self.say(f"Original:       {folder / 'samples' / '0_original.wav'}")
            self.say(f"Reconstruction: {folder / 'samples' / f'0_{bandwidths[-1]:g}kbps.wav'}")
        self.say(f'The model:      codec.load("{folder}")')


def _score(row: Mapping[str, float | None], key: str) -> str:
    return "NaN" if row[key] is None else f"{row[key]:.2f}"
