"""What a LeRobot data set says about itself in meta/info.json and meta/modality.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from groot_thor_ros.core.errors import InputError, choices
from groot_thor_ros.core.files import Fields, user_path
from groot_thor_ros.core.types import Size


@dataclass(frozen=True)
class Part:
    """The values of one state or action key: a slice of a column of the data set's tables."""

    column: str
    span: slice
    names: tuple[str, ...] | None
    """As the data set spells them, such as `shoulder_pan.pos`. They may repeat."""


@dataclass(frozen=True)
class Camera:
    feature: str
    size: Size
    is_video: bool
    """Otherwise its frames are image files inside the tables."""


@dataclass(frozen=True)
class Metadata:
    """Keys are the checkpoint's. One that the data set lacks is an InputError that lists those it has."""

    folder: Path
    version: int
    fps: float
    info: Fields
    modality: Fields

    def camera(self, key: str) -> Camera:
        name = self._entry("video", key).text("original_key", f"observation.images.{key}")
        feature = self._feature(name)
        shape = feature.integers("shape")
        if len(shape) != 3:
            raise feature.wrong("shape", "[height, width, channels]")
        height, width = shape[1:] if shape[0] <= 4 else shape[:2]
        return Camera(name, Size(width, height), feature.text("dtype", "video") != "image")

    def camera_keys(self, wanted: Sequence[str]) -> dict[str, str]:
        """The data set's key for each of the checkpoint's. Other names pair up in order, as in NVIDIA's loader."""
        own = list(self.modality.section("video", {}))
        if len(own) == len(wanted) and all(key == at or key not in own for key, at in zip(wanted, own, strict=True)):
            return dict(zip(wanted, own, strict=True))
        return {key: key for key in wanted}

    def state(self, key: str) -> Part:
        return self._part("state", key, "observation.state")

    def action(self, key: str) -> Part:
        return self._part("action", key, "action")

    def task_column(self, language_key: str) -> str:
        """The column that holds each frame's index into the list of tasks."""
        name = language_key.removeprefix("annotation.")
        if name not in self.modality.section("annotation", {}):
            return "task_index"
        return self._entry("annotation", name).text("original_key", f"annotation.{name}")

    def _entry(self, group: str, key: str) -> Fields:
        entries = self.modality.section(group, {})
        if key not in entries:
            raise InputError(f"{entries.where} lacks '{key}', which the policy needs; {choices(key, entries)}")
        return entries.section(key)

    def _feature(self, name: str) -> Fields:
        features = self.info.section("features")
        if name not in features:
            raise InputError(f"{features.where} lacks '{name}', which modality.json names; {choices(name, features)}")
        return features.section(name)

    def _part(self, group: str, key: str, default_column: str) -> Part:
        entry = self._entry(group, key)
        column, start = entry.text("original_key", default_column), entry.integer("start", least=0)
        span = slice(start, entry.integer("end", least=start + 1))
        names = self.info.section("features").section(column, {}).values.get("names")
        if isinstance(names, dict) and len(names) == 1:  # As in {"motors": [...]}.
            [names] = names.values()
        named = isinstance(names, list) and len(names) >= span.stop and all(isinstance(name, str) for name in names)
        return Part(column, span, tuple(names[span]) if named and names else None)


def is_dataset(path: Path) -> bool:
    return (path / "meta").is_dir()


def read_metadata(folder: str | Path) -> Metadata:
    folder = user_path(folder)
    if not (folder / "meta/info.json").is_file():
        raise InputError(f"{folder} is not a LeRobot data set: it has no meta/info.json")
    info = Fields.from_json(folder / "meta/info.json")
    major = info.text("codebase_version").removeprefix("v").partition(".")[0]
    if major not in ("2", "3"):
        raise info.wrong("codebase_version", "v2.x or v3.x")
    if not 0.1 <= info.number("fps") <= 1000:
        raise info.wrong("fps", "from 0.1 to 1000")
    if not (folder / "meta/modality.json").is_file():
        raise InputError(f"{folder} has no meta/modality.json: copy in the one that the policy was trained with")
    return Metadata(folder, int(major), info.number("fps"), info, Fields.from_json(folder / "meta/modality.json"))
