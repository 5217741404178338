"""Telling the user how far a build is. All of it goes to standard error."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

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


def each(items: Sequence[T]) -> Iterable[T]:
    """With a progress bar, on a terminal."""
    console = Console(stderr=True)
    return track(items, " ", console=console, transient=True) if console.is_terminal else items
