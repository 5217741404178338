"""The two ways in which things go wrong, each with a message meant for the user."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, argument or observation is wrong. Commands exit with status 2."""


class BackendError(RuntimeError):
    """A back end cannot run on this machine, or failed while running."""


def choices(given: object, valid: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest right one, and all of them."""
    names = list(valid)
    nearest = get_close_matches(str(given), names, n=1)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Choices: {', '.join(names) or 'none'}"
