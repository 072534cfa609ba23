"""A progress bar on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from codec import terminal

_LINE_SECONDS = 30


@contextmanager
def progress_bar(description: str, unit: str = "s") -> Iterator[Callable[[float, float], None]]:
    """Yields a function of the amount done and in all. Without a terminal, it prints a line now and then."""
    if not sys.stderr.isatty():
        last = time.monotonic()

        def line(done: float, total: float) -> None:
            nonlocal last
            if time.monotonic() - last > _LINE_SECONDS:
                last = time.monotonic()
                print(f"{description}: {done:,.0f}{f' of {total:,.0f}' if total else ''} {unit}", file=sys.stderr)

        yield line
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=terminal.unescaped(sys.stderr))
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
