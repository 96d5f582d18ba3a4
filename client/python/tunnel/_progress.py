"""Draws a transfer's progress on one line of stderr, and logs its notices."""

import logging
import sys
import time
from typing import Literal, Self

from .options import Display
from .results import Progress

logger = logging.getLogger("tunnel")

_INITIAL_DELAY_SECONDS = 0.5
_REDRAW_INTERVAL_SECONDS = 0.2
_BAR_WIDTH = 20


def _is_interactive() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _format_amount(amount: float, unit: str) -> str:
    return f"{amount / 1e6:,.1f} MB" if unit == "bytes" else f"{amount:,.0f} rows"


def _format_line(progress: Progress, elapsed_seconds: float) -> str:
    rate = _format_amount(progress.done / max(elapsed_seconds, 1e-3), progress.unit)
    if not progress.total:
        return f"{_format_amount(progress.done, progress.unit)}, {rate}/s"
    fraction = min(progress.done / progress.total, 1)
    bar = ("#" * int(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH)
    return f"[{bar}] {fraction:4.0%} of {_format_amount(progress.total, progress.unit)}, {rate}/s"


class ProgressReporter:
    """The native module's progress callback. As a context manager, it erases its line on exit."""

    def __init__(self, display: Display) -> None:
        self._callback = display if callable(display) else None
        self._draws_bar = _is_interactive() if display is None else display is True
        self._start_time = time.monotonic()
        self._next_draw_time = self._start_time + (_INITIAL_DELAY_SECONDS if display is None else 0)
        self._line_width = 0

    def __call__(
        self, done: int, total: int | None, unit: Literal["bytes", "rows"], notices: list[str]
    ) -> None:
        for notice in notices:
            self._erase_line()
            logger.warning("%s", notice)
        if self._callback:
            self._callback(Progress(done, total, unit))
        elif self._draws_bar and (now := time.monotonic()) >= self._next_draw_time:
            line = _format_line(Progress(done, total, unit), now - self._start_time)
            self._next_draw_time = now + _REDRAW_INTERVAL_SECONDS
            self._line_width = max(self._line_width, len(line))
            self._write_text(f"\r{line.ljust(self._line_width)}")

    def _write_text(self, text: str) -> None:
        try:
            print(text, end="", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            # A closed terminal must not fail the transfer.
            self._draws_bar = False

    def _erase_line(self) -> None:
        if self._line_width:
            self._write_text(f"\r{' ' * self._line_width}\r")
            self._line_width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._erase_line()
