"""Which files make up a bag, and which bags a folder."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.files import Fields, read_yaml, refuse_lfs_pointer
from groot_thor_ros.data.storage.blocks import BagFile, zstd
from groot_thor_ros.data.storage.mcap import McapFile
from groot_thor_ros.data.storage.ros1 import Ros1File
from groot_thor_ros.data.storage.sqlite import SqliteFile

_FORMATS: dict[str, type[BagFile]] = {"mcap": McapFile, "db3": SqliteFile, "bag": Ros1File}
_NAME = re.compile(r"(?P<base>[^.].*?)(_\d+)?\.(?P<format>mcap|db3|bag)(\.active|(?P<packed>\.zstd))?")
_SPLIT_GAP = 10**9
"""Nanoseconds by which the next file of a split bag may miss the end of the last."""


class Scratch:
    """Holds the one compressed file that is being read, expanded."""

    def __init__(self) -> None:
        self._folder: TemporaryDirectory[str] | None = None
        self._source: Path | None = None

    def expand(self, path: Path) -> Path:
        self._folder = self._folder or TemporaryDirectory(prefix="groot_thor_")
        target = Path(self._folder.name, "expanded")
        if path != self._source:
            target.unlink(missing_ok=True)  # Not overwritten: another reader may have it open.
            # What a power loss or damage leaves is a shorter file, which its own reader reports.
            with zstd.open(path) as packed, target.open("wb") as plain, suppress(EOFError, zstd.ZstdError):
                shutil.copyfileobj(packed, plain)
            self._source = path
        return target

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


class Part:
    """One file of a bag."""

    def __init__(self, path: Path, scratch: Scratch) -> None:
        name = _NAME.fullmatch(path.name)
        if not name:
            raise InputError(f"{path} is no bag: expected a folder, or a .mcap, .db3 or .bag file")
        self.path, self.series = path, (path.parent, name["base"], name["format"])
        self._scratch = scratch if name["packed"] else None
        try:
            self.file = _FORMATS[name["format"]](self.readable())
        except InputError as error:
            raise InputError(f"cannot read {path}: {error}") from None

    def readable(self) -> Path:
        return self._scratch.expand(self.path) if self._scratch else self.path

    def continues(self, other: "Part") -> bool:
        """rosbag2 names its files after their folder. Others, such as take_1.bag, must follow on in time."""
        folder, base, _ = self.series
        one_bag = not self.file.ros1 and ((folder / "metadata.yaml").exists() or base == folder.resolve().name)
        follows = one_bag or not self.file.end or abs(self.file.start - other.file.end) <= _SPLIT_GAP
        return self.series == other.series and follows


def find_parts(path: Path, scratch: Scratch, notes: list[str]) -> list[list[Part]]:
    """The files of each bag, in the order of their names. `path` is a file, a bag's folder or a folder of bags."""
    if not path.exists():
        raise InputError(f"there is no recording {path}")
    if path.is_file() and path.name != "metadata.yaml":
        refuse_lfs_pointer(path)
        return [[Part(path, scratch)]]
    folder = path if path.is_dir() else path.parent
    files = _bag_files(folder, notes) or [
        file for inner in _in_order(folder) if inner.is_dir() for file in _bag_files(inner, notes)
    ]
    if not files:
        raise InputError(f"{folder} is no recording: it holds no .mcap, .db3 or .bag file, and no meta/info.json")
    bags: list[list[Part]] = []
    for file in files:
        refuse_lfs_pointer(file)
        try:
            part = Part(file, scratch)
        except InputError as error:
            if not bags:
                raise
            notes.append(f"left out a file that is cut short or damaged: {error}")
            continue
        if bags and part.continues(bags[-1][-1]):
            bags[-1].append(part)
        else:
            bags.append([part])
    return bags


def _in_order(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _bag_files(folder: Path, notes: list[str]) -> list[Path]:
    """metadata.yaml is written last and often lost, so it only serves to notice files that are missing."""
    files = [path for path in _in_order(folder) if _NAME.fullmatch(path.name) and path.is_file()]
    with suppress(InputError):
        described = Fields(read_yaml(folder / "metadata.yaml"), "").section("rosbag2_bagfile_information")
        present = {path.name.removesuffix(".zstd") for path in files}
        names = [Path(name).name for name in described.names("relative_file_paths")]
        if missing := [name for name in names if name.removesuffix(".zstd") not in present]:
            notes.append(f"{folder} lacks {', '.join(missing)}, which its metadata.yaml lists")
    # `ros2 bag play` leaves the expanded files beside the compressed ones.
    return [path for path in files if path.suffix != ".zstd" or not path.with_suffix("").exists()]
