"""A progress bar that appears only on a terminal, and only once a compile has taken a while."""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress as Display

T = TypeVar("T")
_DELAY = 0.5  # seconds


class Progress(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._started = time.monotonic()
        self._display: Display | None = None

    def track(self, items: Collection[T], doing: str) -> Iterator[T]:
        for done, item in enumerate(items):
            self.show(doing, done, len(items))
            yield item

    def show(self, doing: str, done: int = 0, total: int | None = None) -> None:
        if self._display is None:
            on_terminal = sys.stderr is not None and sys.stderr.isatty()
            if not on_terminal or time.monotonic() - self._started < _DELAY:
                return
            from rich.console import Console  # slow to import, and rarely needed
            from rich.progress import Progress as Display

            self._display = self.enter_context(
                Display(console=Console(stderr=True), transient=True, redirect_stdout=False)
            )
            self._display.add_task("")
        (task,) = self._display.task_ids
        self._display.update(task, description=f"opweld: {doing}", completed=done, total=total)
