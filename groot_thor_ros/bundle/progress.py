"""Telling the user how far a build is. All of it goes to standard error."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

T = TypeVar("T")

log = logging.getLogger(__name__)


@contextmanager
def phase(title: str) -> Iterator[None]:
    log.info("%s ...", title)
    begin = time.monotonic()
    yield
    log.info("  took %.1f s", time.monotonic() - begin)


def resumed(what: str) -> None:
    log.info("reusing %s from the earlier attempt", what)


@contextmanager
def bar() -> Iterator[Callable[[int, int], None]]:
    """On a terminal, a bar that is told how many steps of how many are done."""
    console = Console(stderr=True)
    with Progress(
        BarColumn(), TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as shown:
        task = shown.add_task("", total=None)
        yield lambda done, total: shown.update(task, completed=done, total=total)


def each(items: Sequence[T]) -> Iterator[T]:
    with bar() as show:
        for done, item in enumerate(items):
            show(done, len(items))
            yield item
