"""ROS 1 bags, after https://wiki.ros.org/Bags/Format/2.0."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.data.storage.blocks import (
    UNREADABLE,
    BagFile,
    Channel,
    Garbled,
    Record,
    check_magic,
    decompress,
    read_span,
)

_MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _BAG_HEADER, _INDEX, _CHUNK, _CHUNK_INFO, _CONNECTION = (bytes([op]) for op in range(2, 8))
_LENGTH = struct.Struct("<I")
_TIME = struct.Struct("<II")

Header = dict[bytes, bytes]


class Ros1File(BagFile):
    ros1 = True

    def _survey(self, path: Path) -> None:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            check_magic(file, _MAGIC, "a ROS 1 bag of version 2.0")
            _, _, header = next(self._walk(file, len(_MAGIC), size), (0, 0, {}))
            if header.get(b"encryptor"):
                raise InputError("it is encrypted: run `rosbag decrypt` on it")
            if not self._add_indexed(file, header, size):
                self.cut_short = True
                del self._blocks[:]
                kinds = (_MESSAGE, _CHUNK, _CONNECTION)
                records = self._walk(file, len(_MAGIC), size)
                self._add_unindexed(file, ((at, stop) for at, stop, header in records if header[b"op"] in kinds))

    def _add_indexed(self, file: BinaryIO, bag: Header, size: int) -> bool:
        """Take the channels and the chunks' times from the file's end. False if that is not whole."""
        try:
            (index,), (chunks,) = struct.unpack("<Q", bag[b"index_pos"]), _LENGTH.unpack(bag[b"chunk_count"])
            for start, stop, header in self._walk(file, index or size, size):
                if header[b"op"] == _CHUNK_INFO:
                    chunk = next(self._walk(file, struct.unpack("<Q", header[b"chunk_pos"])[0], size), None)
                    if chunk is None:
                        return False
                    self._add(*chunk[:2], (_time(header[b"start_time"]), _time(header[b"end_time"])))
                    chunks -= 1
                else:
                    self._add_unindexed(file, [(start, stop)])
        except UNREADABLE:
            return False
        return index > 0 and chunks == 0

    def _walk(self, file: BinaryIO, at: int, size: int) -> Iterator[tuple[int, int, Header]]:
        """Each record's start, end and header, as far as they can be read."""
        while at < size:
            try:
                (length,) = _LENGTH.unpack(read_span(file, at, at + 4))
                head = read_span(file, at + 4, at + 8 + length)
                header, (data_length,) = _header(head[:length]), _LENGTH.unpack(head[length:])
            except UNREADABLE:
                return
            if b"op" not in header:
                return
            yield at, (at := min(at + 8 + length + data_length, size)), header

    def _read(self, file: BinaryIO, start: int, stop: int) -> Iterator[Record]:
        return self._parse(read_span(file, start, stop), in_chunk=False)

    def _parse(self, data: memoryview, in_chunk: bool) -> Iterator[Record]:
        at = 0
        while at < len(data):
            (length,) = _LENGTH.unpack_from(data, at)
            header = _header(data[at + 4 : (at := at + 4 + length)])
            (length,) = _LENGTH.unpack_from(data, at)
            body, kind = data[at + 4 : (at := at + 4 + length)], header[b"op"]
            if kind == _CHUNK and length and not in_chunk:  # An unfinished chunk claims to be empty.
                (size,) = _LENGTH.unpack(header[b"size"])
                records = decompress(body, header[b"compression"].decode(), size)
                yield from self._parse(memoryview(records), in_chunk=True)
            if len(body) < length:
                raise Garbled
            if kind == _MESSAGE:
                yield _time(header[b"time"]), _LENGTH.unpack(header[b"conn"])[0], body
            elif kind == _CONNECTION:
                name = _header(body)[b"type"].decode().replace("/", "/msg/")
                self.channels[_LENGTH.unpack(header[b"conn"])[0]] = Channel(header[b"topic"].decode(), name)


def _header(view: memoryview) -> Header:
    data, fields, at = bytes(view), {}, 0
    while at < len(data):
        (length,) = _LENGTH.unpack_from(data, at)
        name, equals, value = data[at + 4 : (at := at + 4 + length)].partition(b"=")
        if not equals:
            raise Garbled
        fields[name] = value
    return fields


def _time(field: bytes) -> int:
    seconds, nanoseconds = _TIME.unpack(field)
    return seconds * 10**9 + nanoseconds
