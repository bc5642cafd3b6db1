"""Progress bars, drawn on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import Progress as Display

Advance = Callable[[int], None]

_PATIENCE_SECONDS = 1.0


@dataclass(frozen=True)
class Progress:
    """`show=None` draws a bar on a terminal or in a notebook, once the work has run a second."""

    show: bool | None = None

    @contextmanager
    def __call__(self, description: str, total: int) -> Iterator[Advance]:
        """Yield a function to call with each amount of work done."""
        console = Console(file=sys.stderr)
        if self.show is False or not (self.show or console.is_terminal or console.is_jupyter):
            yield lambda _: None
            return
        display = Display(
            console=console, transient=not self.show, redirect_stdout=False, redirect_stderr=False
        )
        task = display.add_task(description, total=total)
        due = time.monotonic() + (0 if self.show else _PATIENCE_SECONDS)

        def advance(amount: int) -> None:
            display.advance(task, amount)
            if time.monotonic() >= due:
                display.start()

        try:
            yield advance
        finally:
            if display.live.is_started:
                display.stop()
