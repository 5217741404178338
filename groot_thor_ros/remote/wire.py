"""Messages as MessagePack, with arrays in either of NVIDIA's two encodings. Nothing is ever unpickled."""

import io
import re
import reprlib
from collections.abc import Mapping, Sized
from enum import Enum
from functools import lru_cache, partial
from typing import Any

import msgpack
import numpy as np
from numpy.lib import format as npy

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.types import Array

# A byte on the wire can stand for a Python object, so a limit on bytes alone would bound neither time nor memory.
MAX_VALUES = 200_000
MAX_LENGTH = 4096
MAX_ARRAYS = 1024
_MAX_NPY_HEADER = 256
_PLAIN_TYPE = re.compile(r"[<>|=]?[biufcSU]\d{1,6}")
_EITHER = {name: (name.encode(), name) for name in ("nd", "type", "kind", "shape", "data", "as_npy")}


class Encoding(Enum):
    CURRENT = "__ModalityConfig__"
    """Arrays as msgpack-numpy writes them. The value is what marks a modality config."""
    OLD = "__ModalityConfig_class__"
    """Arrays as .npy files: N1.6, and the first release of N1.7."""


class Writer:
    """Keeps its buffer, because touching fresh memory costs several times as much as copying frames into it."""

    def __init__(self, encoding: Encoding = Encoding.CURRENT) -> None:
        self._new = partial(
            msgpack.Packer, default=_write_current if encoding is Encoding.CURRENT else _write_old, autoreset=False
        )
        self._packer = self._new()

    def write(self, message: Any) -> memoryview:
        """Valid until the next call."""
        try:
            self._packer.reset()
        except BufferError:  # ZeroMQ lets go of the last message on a thread of its own, which may be late.
            self._packer = self._new()
        try:
            self._packer.pack(message)
        except UnicodeEncodeError:
            raise InputError("the text to be sent is not valid Unicode") from None
        return self._packer.getbuffer()


def pack(message: Any, encoding: Encoding = Encoding.CURRENT) -> bytes:
    return bytes(Writer(encoding).write(message))


def unpack(data: bytes | memoryview) -> tuple[Any, Encoding]:
    """The message, its arrays read-only, and the encoding that they came in."""
    reader = _Reader()
    try:
        message = msgpack.unpackb(
            data,
            object_hook=reader.read_map,
            list_hook=reader.count,
            max_array_len=MAX_LENGTH,
            max_map_len=MAX_LENGTH,
            max_ext_len=0,
        )
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"the message is not valid MessagePack: {str(error) or type(error).__name__}") from None
    return message, reader.encoding


class _Reader:
    def __init__(self) -> None:
        self.encoding, self._values, self._arrays = Encoding.CURRENT, 0, 0

    def count(self, container: Sized) -> Any:
        self._values += len(container)
        if self._values > MAX_VALUES:
            raise InputError(f"the message has more than {MAX_VALUES} values outside its arrays")
        return container

    def read_map(self, entries: dict[Any, Any]) -> Any:
        self.count(entries)
        old = "__ndarray_class__" in entries or b"__ndarray_class__" in entries
        if not (old or b"nd" in entries or ("nd" in entries and "type" in entries)):
            return entries
        self._arrays += 1
        if self._arrays > MAX_ARRAYS:
            raise InputError(f"the message has more than {MAX_ARRAYS} arrays")
        if old:
            self.encoding = Encoding.OLD
            return _read_old(_field(entries, "as_npy"))
        if _field(entries, "kind") in (b"O", "O"):
            raise InputError("an array holds pickled objects, which are refused")
        dtype, data = _field(entries, "type"), _field(entries, "data")
        if _field(entries, "nd"):
            return _view(data, dtype, _field(entries, "shape"))
        return _view(data, dtype, ()).item()


def _field(entries: Mapping[Any, Any], name: str) -> Any:
    binary, text = _EITHER[name]
    return entries[binary] if binary in entries else entries.get(text)


def _view(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Array:
    dtype = dtype.decode("latin-1") if isinstance(dtype, bytes) else dtype
    if not isinstance(dtype, str) or not _PLAIN_TYPE.fullmatch(dtype):
        raise InputError(f"an array has the type {reprlib.repr(dtype)}: objects, pickles and records are refused")
    try:
        if len(shape) > 8 or min(shape, default=0) < 0:
            raise ValueError
        return np.frombuffer(data, dtype).reshape(shape, order=order)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"an array's data does not fit its type {dtype} and shape {reprlib.repr(shape)}") from None


def _read_old(file: Any) -> Array:
    if not isinstance(file, bytes):
        raise InputError("an array's as_npy is not the bytes of a .npy file")
    end = 10 + int.from_bytes(file[8:10], "little")
    return _view(memoryview(file)[end:], *_read_header(file[: min(end, _MAX_NPY_HEADER)]))


@lru_cache(maxsize=256)
def _read_header(header: bytes) -> tuple[str, tuple[int, ...], str]:
    """A client sends the same few headers again and again, and parsing one takes longer than copying a frame."""
    file = io.BytesIO(header)
    try:
        npy.read_magic(file)
        shape, fortran, dtype = npy.read_array_header_1_0(file)
    except Exception:  # numpy lets the errors of Python's own parser through.
        raise InputError("an array's as_npy does not begin with the header of a .npy file") from None
    return dtype.str, shape, "F" if fortran else "C"


def _plain(value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{reprlib.repr(value)} cannot be sent: only numbers, text and arrays of numbers can")
    return array


def _bytes(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


def _write_current(value: Any) -> Any:
    array = _plain(value)
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": _bytes(array)}


def _write_old(value: Any) -> Any:
    array = _plain(value)
    return {"__ndarray_class__": True, "as_npy": _write_header(array.dtype.str, array.shape) + _bytes(array)}


@lru_cache(maxsize=256)
def _write_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()
