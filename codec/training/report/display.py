"""What a run says on the terminal or in a notebook."""

import html
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from codec import terminal

_LINE_SECONDS, _NOTEBOOK_SECONDS = 20, 0.5
"""The time between lines of progress in a file, and between updates of a notebook's bar."""
_NOTEBOOK_BAR = '<progress value="{task.completed}" max="{task.total}"></progress> {text}'


class Display:
    """A progress bar on a terminal or in a notebook, and an occasional line in a file."""

    def __init__(self, quiet: bool = False) -> None:
        self._in_notebook = Console().is_jupyter and not quiet
        self._notebook_output: Any = None
        """An ordinary output that is updated in place, so that a notebook needs no widgets."""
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
        self._line, self._shown_at = "", 0.0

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
            from IPython.display import display

            self._notebook_output = display(self._for_notebook(f"step {done}/{total}"), raw=True, display_id=True)
        try:
            yield
        finally:
            self._bar.live.stop()
            if self._notebook_output and self._line:
                self._show_line()

    def advance(self, step: int, metrics: Mapping[str, float]) -> None:
        """Show that `step` is done, with its losses."""
        task = self._bar.tasks[0]
        losses = "  ".join(
            f"{key.removeprefix('loss/')} {value:.3g}" for key, value in metrics.items() if key.startswith("loss/")
        )
        headline = f"mel loss {metrics['loss/mel']:.3g}" if "loss/mel" in metrics else losses
        self._bar.update(task.id, completed=step, description=headline)
        time_left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
        self._line = f"step {step}/{task.total}{time_left}: {losses}"
        self._shown_at = self._shown_at or time.monotonic()
        interval = _NOTEBOOK_SECONDS if self._in_notebook else _LINE_SECONDS
        if self._bar.disable and time_left and time.monotonic() - self._shown_at > interval:
            self._show_line()

    def _show_line(self) -> None:
        if self._notebook_output:
            self._notebook_output.update(self._for_notebook(self._line), raw=True)
        else:
            self.say(self._line)
        self._shown_at = time.monotonic()

    def _for_notebook(self, text: str) -> dict[str, str]:
        return {"text/plain": text, "text/html": _NOTEBOOK_BAR.format(task=self._bar.tasks[0], text=html.escape(text))}

    def table(self, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(*heading, box=None)
        for row in rows:
            table.add_row(*map(terminal.line, row))
        self._console.print(table)
