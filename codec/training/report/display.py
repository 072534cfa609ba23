"""What a run says on the terminal or in a notebook."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from codec import terminal
from codec.training.report.notebook import NotebookBar

_LINE_SECONDS = 20


class Display:
    """A progress bar on a terminal or in a notebook, and an occasional line in a file."""

    def __init__(self, quiet: bool = False) -> None:
        self._in_notebook = Console().is_jupyter and not quiet
        self._notebook_bar: NotebookBar | None = None
        # mpirun gives its processes a terminal even when their output goes to a file.
        plain_text = self._in_notebook or "OMPI_COMM_WORLD_SIZE" in os.environ
        self._console = Console(
            file=terminal.unescaped(sys.stdout),
            markup=False,
            highlight=False,
            emoji=False,
            quiet=quiet,
            force_terminal=False if plain_text else None,
            force_jupyter=False,  # In a notebook, Rich would make each line an HTML output of its own.
        )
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
        self._console.print(terminal.lines(message), soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(f"Warning: {terminal.message(message)}", style="yellow", soft_wrap=True)

    @contextmanager
    def steps(self, done: int, total: int) -> Iterator[None]:
        """Show progress within the block, starting from `done` of `total` steps."""
        self._bar.add_task("", completed=done, total=total)
        self._bar.start()
        if self._in_notebook:
            self._notebook_bar = NotebookBar(done, total)
        try:
            yield
        finally:
            self._bar.live.stop()
            if self._notebook_bar:
                self._notebook_bar.show()

    def advance(self, step: int, metrics: Mapping[str, float]) -> None:
        """Show that `step` is done, with its losses."""
        task = self._bar.tasks[0]
        losses = "  ".join(
            f"{key.removeprefix('loss/')} {value:.3g}" for key, value in metrics.items() if key.startswith("loss/")
        )
        headline = f"mel loss {metrics['loss/mel']:.3g}" if "loss/mel" in metrics else losses
        self._bar.update(task.id, completed=step, description=headline)
        time_left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
        if self._notebook_bar:
            self._notebook_bar.advance(step, f"{time_left}: {losses}")
        elif self._bar.disable:
            self._last_line = self._last_line or time.monotonic()
            if time_left and time.monotonic() - self._last_line > _LINE_SECONDS:
                self.say(f"step {step}/{task.total}{time_left}: {losses}")
                self._last_line = time.monotonic()

    def table(self, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(*heading, box=None)
        for row in rows:
            table.add_row(*map(terminal.line, row))
        self._console.print(table)
