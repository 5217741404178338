"""The progress bar of the long commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(title: str = "") -> Iterator[Callable[..., None]]:
    """On standard error, if that is a terminal. Tell it the share that is done, or so many steps of so many."""
    console = Console(stderr=True)
    if not console.is_terminal:  # In some releases of rich, even a disabled bar leaves an empty line.
        yield lambda done, total=1: None
        return
    with Progress(console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total=1: bar.update(task, completed=done, total=total)
