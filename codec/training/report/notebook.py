"""A progress bar for Jupyter. It is an ordinary output that is updated in place, so it needs no widgets."""

import html
import time

_UPDATE_SECONDS = 0.5


class NotebookBar:
    def __init__(self, done: int, total: int) -> None:
        from IPython.display import display

        self._done, self._total, self._note = done, total, ""
        self._output = display(self._content(), raw=True, display_id=True)
        self._shown_at = time.monotonic()

    def advance(self, done: int, note: str) -> None:
        self._done, self._note = done, note
        if time.monotonic() - self._shown_at > _UPDATE_SECONDS:
            self.show()

    def show(self) -> None:
        self._output.update(self._content(), raw=True)
        self._shown_at = time.monotonic()

    def _content(self) -> dict[str, str]:
        text = f"step {self._done}/{self._total}{self._note}"
        bar = f'<progress value="{self._done}" max="{self._total}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}
