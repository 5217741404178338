"""MCAP, after https://mcap.dev/spec."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.data.storage.blocks import BagFile, Channel, Garbled, Record, check_magic, decompress, read_span

_MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 2, 3, 4, 5, 6, 15
_RECORD = struct.Struct("<BQ")
_MESSAGE_HEAD = struct.Struct("<H4xQ8x")
_CHUNK_HEAD = struct.Struct("<QQQI")


class McapFile(BagFile):
    def _survey(self, path: Path) -> None:
        self._schemas: dict[int, str] = {}
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            check_magic(file, _MAGIC, "an MCAP file")
            tail = read_span(file, max(size - 37, 0), size)
            self.cut_short = len(tail) < 37 or tail[0] != _FOOTER or tail[-8:] != _MAGIC
            summary = 0 if self.cut_short else int.from_bytes(tail[9:17], "little")
            if 0 < summary < size:
                self._add_unindexed(file, self._walk(file, summary, size, trust_chunks=False))
            summarised = bool(self.channels and self._schemas)
            self._add_unindexed(file, self._walk(file, len(_MAGIC), size, trust_chunks=summarised))

    def _walk(self, file: BinaryIO, at: int, size: int, trust_chunks: bool) -> Iterator[tuple[int, int]]:
        """The records that have to be read. Once the channels are known, a chunk's heading is enough."""
        while len(head := read_span(file, at, at + 25)) == 25:
            kind, length = _RECORD.unpack_from(head)
            stop = at + _RECORD.size + length
            if kind in (_DATA_END, _FOOTER):
                return
            if not kind or (stop > size and not self.cut_short):
                break
            if kind == _CHUNK and trust_chunks:
                if any(times := struct.unpack_from("<QQ", head, _RECORD.size)):
                    self._add(at, stop, times)
                else:  # Either it has no messages, or all of them are at time zero.
                    yield at, stop
            elif _SCHEMA <= kind <= _CHUNK:
                yield at, min(stop, size)
            at = min(stop, size)
        self.cut_short = True

    def _read(self, file: BinaryIO, start: int, stop: int) -> Iterator[Record]:
        return self._parse(read_span(file, start, stop), in_chunk=False)

    def _parse(self, data: memoryview, in_chunk: bool) -> Iterator[Record]:
        at = 0
        while at < len(data):
            kind, length = _RECORD.unpack_from(data, at)
            body = data[at + _RECORD.size : (at := at + _RECORD.size + length)]
            if kind == _CHUNK and not in_chunk:
                yield from self._parse(_chunk_records(body, whole=len(body) == length), in_chunk=True)
            if len(body) < length or not kind:
                raise Garbled
            if kind == _MESSAGE:
                channel, time = _MESSAGE_HEAD.unpack_from(body)
                yield time, channel, body[_MESSAGE_HEAD.size :]
            elif kind == _SCHEMA:
                [self._schemas[struct.unpack_from("<H", body)[0]]] = _strings(body, 2, 1)
            elif kind == _CHANNEL:
                channel, schema = struct.unpack_from("<HH", body)
                topic, encoding = _strings(body, 4, 2)
                if encoding == "ros1":
                    raise InputError("it holds ROS 1 messages: give the original .bag, or convert it to ROS 2")
                name = self._schemas.get(schema, "") if encoding == "cdr" else f"{encoding} data"
                self.channels[channel] = Channel(topic, name)


def _chunk_records(body: memoryview, whole: bool) -> memoryview:
    _, _, size, checksum = _CHUNK_HEAD.unpack_from(body)
    [compression] = _strings(body, _CHUNK_HEAD.size, 1)
    at = _CHUNK_HEAD.size + 4 + len(compression)
    (length,) = struct.unpack_from("<Q", body, at)
    records = decompress(body[at + 8 : at + 8 + length], compression, size)
    if whole and (len(records) != size or (checksum and zlib.crc32(records) != checksum)):
        raise Garbled
    return memoryview(records)


def _strings(body: memoryview, at: int, count: int) -> Iterator[str]:
    for _ in range(count):
        (length,) = struct.unpack_from("<I", body, at)
        yield str(body[at + 4 : (at := at + 4 + length)], "utf-8", "replace")
