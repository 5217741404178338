"""Reading users' JSON and YAML files, with errors that name the file and the field."""

import json
import math
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from groot_thor_ros.core.errors import InputError

MAX_JSON_BYTES = 64 << 20
MAX_YAML_BYTES = 256 << 10
REQUIRED: Any = object()


def cache_file(description: str, folder: Path | None = None) -> Path:
    """A file named after what it is valid for, by default in the user's cache folder."""
    folder = folder or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "groot_thor"
    return folder / re.sub(r"[^\w.]+", "-", description)


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS holds a short text in place of each large file."""
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_text(path: Path, max_bytes: int = MAX_JSON_BYTES) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes >> 10} KiB")
        refuse_lfs_pointer(path)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


def read_yaml(path: Path) -> Any:
    """YAML 1.2: `1e-3` is a number, `on` and `y` are text, and a repeated key is an error."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        return YAML(typ="safe", pure=True).load(read_text(path, MAX_YAML_BYTES))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


@dataclass(frozen=True)
class Fields:
    """Typed access to one map of a file. A null counts as absent; `where` starts every error."""

    values: Mapping[str, Any]
    where: str

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise InputError(f"{self.where} must be a map of names to values")

    @classmethod
    def from_json(cls, path: Path) -> "Fields":
        return cls(read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def over(self, defaults: Mapping[str, Any]) -> "Fields":
        return Fields({**defaults, **self.values}, self.where)

    def section(self, key: str, default: Any = REQUIRED) -> "Fields":
        return Fields(self._get(key, default, Mapping, "a map"), f"{self.where}: {key}")

    def text(self, key: str, default: Any = REQUIRED) -> str:
        return self._get(key, default, str, "text")

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        return self._get(key, default, bool, "true or false")

    def number(self, key: str, default: Any = REQUIRED) -> float:
        value = self._get(key, default, (int, float), "a number")
        if key in self and (isinstance(value, bool) or not math.isfinite(value)):
            raise self.wrong(key, "a finite number")
        return value

    def integer(self, key: str, default: Any = REQUIRED, *, least: int = 1) -> int:
        value = self.number(key, default)
        if key not in self:
            return default
        if value != int(value) or value < least:
            raise self.wrong(key, f"a whole number of at least {least}")
        return int(value)

    def items(self, key: str, default: Any = REQUIRED) -> list[Any]:
        return self._get(key, default, list, "a list")

    def names(self, key: str, default: Any = REQUIRED) -> tuple[str, ...]:
        values = self.items(key, default)
        if not all(isinstance(value, str) for value in values):
            raise self.wrong(key, "a list of names")
        return tuple(values)

    def integers(self, key: str, default: Any = REQUIRED) -> tuple[int, ...]:
        values = self.items(key, default)
        if not all(type(value) in (int, float) and float(value).is_integer() for value in values):
            raise self.wrong(key, "a list of whole numbers")
        return tuple(int(value) for value in values)

    def wrong(self, key: str, expected: str) -> InputError:
        return InputError(f"{self.where}: {key} must be {expected}, not {reprlib.repr(self.values.get(key))}")

    def _get(self, key: str, default: Any, kind: type | tuple[type, ...], expected: str) -> Any:
        if key not in self:
            if default is REQUIRED:
                raise InputError(f"{self.where}: {key} is missing")
            return default
        if not isinstance(self.values[key], kind):
            raise self.wrong(key, expected)
        return self.values[key]
