"""Where a run of the demo puts its files. Nothing that exists is ever overwritten."""

from itertools import count
from pathlib import Path

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.files import user_path

DEFAULT = "groot_demo"


def choose_folder(wanted: Path | None) -> Path:
    """A folder that is empty or yet to be made. By default DEFAULT, or DEFAULT_2 and so on."""
    if wanted is None:
        names = (DEFAULT if number == 1 else f"{DEFAULT}_{number}" for number in count(1))
        return next(path for path in map(Path, names) if not path.exists())
    wanted = user_path(wanted)
    if wanted.exists() and (not wanted.is_dir() or any(wanted.iterdir())):
        raise InputError(f"{wanted} exists and is not an empty folder: name another output")
    return wanted
