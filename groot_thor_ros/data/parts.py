"""Which files make up a bag, and which bags a folder."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.files import Fields, by_number, read_yaml, refuse_lfs_pointer
from groot_thor_ros.data.storage.blocks import BagFile, Record, zstd
from groot_thor_ros.data.storage.mcap import McapFile
from groot_thor_ros.data.storage.ros1 import Ros1File
from groot_thor_ros.data.storage.sqlite import SqliteFile

_FORMATS: dict[str, type[BagFile]] = {"mcap": McapFile, "db3": SqliteFile, "bag": Ros1File}
_NAME = re.compile(r"(?P<base>[^.].*?)(_\d+)?\.(?P<format>mcap|db3|bag)(\.active|(?P<packed>\.zstd))?")
_KEPT_FREE = 256 << 20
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
            room = shutil.disk_usage(self._folder.name).free - _KEPT_FREE
            # What a power loss or damage leaves is a shorter file, which its own reader reports.
            with zstd.open(path) as packed, target.open("wb") as plain, suppress(EOFError, zstd.ZstdError):
                while piece := packed.read(1 << 16):
                    if (room := room - plain.write(piece)) < 0:
                        raise OSError(f"{path} does not fit into {gettempdir()} once expanded: set TMPDIR elsewhere")
            self._source = path
        return target

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


class Part:
    """One file of a bag. It is surveyed only once that is needed, as it may have to be expanded first."""

    def __init__(self, path: Path, scratch: Scratch) -> None:
        refuse_lfs_pointer(path)
        name = _NAME.fullmatch(path.name)
        if not name:
            raise InputError(f"{path} is no bag: expected a folder, or a .mcap, .db3 or .bag file")
        self.path, self._series = path, (path.parent, name["base"], name["format"])
        self._scratch = scratch if name["packed"] else None

    @cached_property
    def file(self) -> BagFile:
        return _FORMATS[self._series[2]](self._plain())

    @cached_property
    def fault(self) -> str | None:
        """Why there is no `file`."""
        try:
            _ = self.file
        except InputError as error:
            return f"cannot read {self.path}: {error}"
        return None

    def records(self, channels: Collection[int]) -> Iterator[Record]:
        try:
            yield from self.file.records(self._plain(), channels)
        except InputError as error:
            raise InputError(f"cannot read {self.path}: {error}") from None

    def continues(self, bag: list["Part"]) -> bool:
        """rosbag2 names its files after their folder. Others, such as take_1.bag, must follow on in time."""
        folder, base, kind = self._series
        if self._series != bag[0]._series:
            return False
        if kind != "bag" and ((folder / "metadata.yaml").exists() or base == folder.resolve().name):
            return True
        if self.fault or not self.file.end:
            return True
        last = next((part for part in reversed(bag) if not part.fault and part.file.end), None)
        return last is not None and abs(self.file.start - last.file.end) <= _SPLIT_GAP

    def _plain(self) -> Path:
        return self._scratch.expand(self.path) if self._scratch else self.path


def find_parts(path: Path, scratch: Scratch) -> list[list[Part]]:
    """The files of each bag, in the order of their names. `path` is a file, a bag's folder or a folder of bags."""
    if not path.exists():
        raise InputError(f"there is no recording {path}")
    if path.is_file() and path.name != "metadata.yaml":
        return [[Part(path, scratch)]]
    folder = path if path.is_dir() else path.parent
    files = _bag_files(folder) or [file for inner in _in_order(folder) if inner.is_dir() for file in _bag_files(inner)]
    if not files:
        raise InputError(f"{folder} is no recording: it holds no .mcap, .db3 or .bag file, and no meta/info.json")
    bags: list[list[Part]] = []
    for part in (Part(file, scratch) for file in files):
        if bags and part.continues(bags[-1]):
            bags[-1].append(part)
        else:
            bags.append([part])
    return bags


def missing_files(folder: Path) -> str | None:
    """A note. metadata.yaml is written last and often lost, so this is all that it serves for."""
    if not (path := folder / "metadata.yaml").exists():
        return None
    try:
        listed = Fields(read_yaml(path), str(path)).section("rosbag2_bagfile_information").names("relative_file_paths")
    except InputError as error:
        return f"a missing file of the bag would go unnoticed: {error}"
    present = {file.name.removesuffix(".zstd") for file in _bag_files(folder)}
    missing = [name for each in listed if (name := Path(each).name).removesuffix(".zstd") not in present]
    return f"{folder} lacks {', '.join(missing)}, which its metadata.yaml lists" if missing else None


def _in_order(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=by_number)


def _bag_files(folder: Path) -> list[Path]:
    files = [path for path in _in_order(folder) if _NAME.fullmatch(path.name) and path.is_file()]
    # `ros2 bag play` leaves the expanded files beside the compressed ones.
    return [path for path in files if path.suffix != ".zstd" or not path.with_suffix("").exists()]
