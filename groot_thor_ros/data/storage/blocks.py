"""What the formats share: a file is a row of blocks, whose messages are merged by time."""

import bz2
import heapq
import struct
import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from lz4.frame import LZ4FrameDecompressor

from groot_thor_ros.core.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BLOCK_BYTES = 512 << 20
MAX_HELD_BYTES = 1 << 30
"""Of the blocks that overlap in time, and so have to be merged."""
END_OF_TIME = 2**62
"""The year 2116. Sums of later times would not fit 64 bits."""
_RECORD_BYTES = 400
"""What Python needs for a record, besides its data."""
_RUN_BYTES = 1 << 20
_DECOMPRESSORS = {"zstd": zstd.ZstdDecompressor, "lz4": LZ4FrameDecompressor, "bz2": bz2.BZ2Decompressor}

Record = tuple[int, int, bytes | memoryview]
"""A message's log time in nanoseconds, its channel and its serialised data."""


class Channel(NamedTuple):
    topic: str
    type: str


class Garbled(Exception):
    """The bytes are not what the format says."""


UNREADABLE = (Garbled, struct.error, UnicodeDecodeError, LookupError)


def decompress(data: bytes | memoryview, compression: str, size: int = MAX_BLOCK_BYTES) -> bytes | memoryview:
    """At most `size` bytes; from data that are cut short, as many as they hold."""
    if compression in ("", "none"):
        return data
    if size > MAX_BLOCK_BYTES:
        raise Garbled
    try:
        return _DECOMPRESSORS[compression]().decompress(data, size)
    except (zstd.ZstdError, RuntimeError, OSError):
        raise Garbled from None


def read_span(file: BinaryIO, start: int, stop: int) -> memoryview:
    if stop - start > MAX_BLOCK_BYTES:
        raise Garbled
    file.seek(start)
    return memoryview(file.read(stop - start))


class BagFile(ABC):
    """Surveyed once, and read as often as needed. It keeps 24 bytes for each block, and no open file."""

    ros1 = False

    def __init__(self, path: Path) -> None:
        self.channels: dict[int, Channel] = {}
        self.start, self.end = END_OF_TIME, 0
        self.cut_short = False
        self.damaged: set[int] = set()
        """The offsets of blocks that could not be read to their end."""
        self._blocks = array("q")
        self._survey(path)

    def records(self, path: Path, channels: Collection[int]) -> Iterator[Record]:
        """In the order of time, even where the writer went topic by topic."""
        blocks = np.frombuffer(self._blocks, dtype=np.int64).reshape(-1, 3)
        waiting: list[tuple[int, int, int, Record]] = []
        held: list[tuple[int, int]] = []  # Each block's last time that is wanted, and its bytes.
        room = MAX_HELD_BYTES
        with path.open("rb", buffering=0) as file:
            for index in np.argsort(blocks[:, 0], kind="stable"):
                first, start, stop = blocks[index].tolist()
                while waiting and waiting[0][0] < first:
                    yield heapq.heappop(waiting)[3]
                while held and held[0][0] < first:
                    room += heapq.heappop(held)[1]
                last, size = -1, 0
                for at, record in enumerate(self._salvage(file, start, stop)):
                    size += len(record[2]) + _RECORD_BYTES
                    if size > room:
                        raise InputError(
                            f"more than {MAX_HELD_BYTES >> 20} MiB of its messages lie in blocks that overlap in time: "
                            "is one topic logged on another clock, or at time zero?"
                        )
                    if record[1] in channels:
                        heapq.heappush(waiting, (record[0], start, at, record))
                        last = max(last, record[0])
                heapq.heappush(held, (last, size))
                room -= size
        while waiting:
            yield heapq.heappop(waiting)[3]

    @abstractmethod
    def _survey(self, path: Path) -> None:
        """Find the channels and the blocks."""

    @abstractmethod
    def _read(self, file: BinaryIO, start: int, stop: int) -> Iterator[Record]:
        """The messages between two offsets. Channels declared there are noted."""

    def _salvage(self, file: BinaryIO, start: int, stop: int) -> Iterator[Record]:
        try:
            for record in self._read(file, start, stop):
                if not 0 <= record[0] < END_OF_TIME:
                    raise Garbled
                yield record
        except UNREADABLE:
            self.damaged.add(start)

    def _add(self, start: int, stop: int, times: Iterable[int]) -> None:
        """Note a block, given its messages' times or only the first and last."""
        if known := array("q", (time for time in times if time < END_OF_TIME)):
            self._blocks.extend((first := min(known), start, stop))
            self.start, self.end = min(self.start, first), max(self.end, max(known))

    def _add_unindexed(self, file: BinaryIO, spans: Iterable[tuple[int, int]]) -> None:
        """Read these records to learn their times. Small neighbours become one block."""

        def add(start: int, stop: int) -> None:
            self._add(start, stop, (time for time, _, _ in self._salvage(file, start, stop)))

        first = last = 0
        for start, stop in spans:
            if start != last or stop - first > _RUN_BYTES:
                add(first, last)
                first = start
            last = stop
        add(first, last)


def check_magic(file: BinaryIO, magic: bytes, kind: str) -> None:
    if file.read(len(magic)) != magic:
        raise InputError(f"it is not {kind}")
