"""rosbag2's sqlite3 storage. A damaged file is read page by page, after https://sqlite.org/fileformat.html."""

import sqlite3
import struct
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.data.storage.blocks import (
    END_OF_TIME,
    MAX_BLOCK_BYTES,
    BagFile,
    Channel,
    Garbled,
    Record,
    check_magic,
    read_span,
)

_TEXTS = "typeof(name) = 'text' AND typeof(type) = 'text'"
_WHOLE = f"typeof(timestamp) = 'integer' AND typeof(data) = 'blob' AND timestamp BETWEEN 0 AND {END_OF_TIME}"
"""SQLite lets a damaged row hold anything in any column."""
_DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError)  # The second where an error quotes garbled bytes.
_TABLE_LEAF = b"\x0d"
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, 8: 0, 9: 0}
"""By serial type. Types 8 and 9 are the constants 0 and 1."""


class SqliteFile(BagFile):
    def records(self, path: Path, channels: Collection[int]) -> Iterator[Record]:
        if self.cut_short:
            yield from super().records(path, channels)
            return
        wanted = ",".join("?" * len(channels))
        query = f"SELECT timestamp, topic_id, data FROM messages WHERE topic_id IN ({wanted}) AND {_WHOLE} ORDER BY 1"
        with closing(_connect(path)) as database:
            try:
                yield from database.execute(query, tuple(channels))
            except _DAMAGE as error:
                raise InputError(f"it is damaged: {error}") from None

    def _survey(self, path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            check_magic(file, b"SQLite format 3\0", "an SQLite file")
            try:
                with closing(_connect(path)) as database:
                    self._read_channels(database)
                    # Through the table and through its index, so that damage to either shows now.
                    database.execute("SELECT count(timestamp) FROM messages").fetchone()
                    times = f"SELECT min(timestamp), max(timestamp) FROM messages NOT INDEXED WHERE {_WHOLE}"
                    start, end = database.execute(times).fetchone()
                    self.start, self.end = (self.start, self.end) if start is None else (start, end)
            except _DAMAGE:
                self._survey_pages(path, file)

    def _read_channels(self, database: sqlite3.Connection) -> None:
        topics = database.execute(f"SELECT id, name, type FROM topics WHERE {_TEXTS}")
        self.channels = {key: Channel(name, kind) for key, name, kind in topics}

    def _survey_pages(self, path: Path, file: BinaryIO) -> None:
        """SQL reaches rows through pages that are written last, so it may find none of those that are there."""
        self.cut_short = True
        try:
            with closing(_connect(path)) as database:
                database.execute("PRAGMA writable_schema = ON")  # Tolerates a file shorter than its header says.
                self._read_channels(database)
        except _DAMAGE as error:
            raise InputError(f"its list of topics cannot be read: {error}") from None
        page_size, reserved = struct.unpack(">H2xB", read_span(file, 16, 21))
        self._page_size = 65536 if page_size == 1 else page_size
        self._usable = self._page_size - reserved
        for start in range(self._page_size, path.stat().st_size - self._page_size + 1, self._page_size):
            if read_span(file, start, start + 1) == _TABLE_LEAF:
                stop = start + self._page_size
                self._add(start, stop, (time for time, _, _ in self._salvage(file, start, stop)))

    def _read(self, file: BinaryIO, start: int, stop: int) -> Iterator[Record]:
        """The rows of one leaf page that look like (id, topic_id, timestamp, data)."""
        page = read_span(file, start, stop)
        (count,) = struct.unpack_from(">H", page, 3)
        for cell in struct.unpack_from(f">{count}H", page, 8):
            row = self._payload(file, page, cell)
            (body,), at = _varints(row, 0, 1)
            (key, topic, time, data), at = _varints(row, at, 4) if body > 4 else ([1, 0, 0, 0], 0)
            if at != body or key or topic not in _INTEGER_BYTES or time not in _INTEGER_BYTES or data < 12 or data % 2:
                return
            numbers = []
            for kind in (topic, time):
                field = row[at : (at := at + _INTEGER_BYTES[kind])]
                numbers.append(int.from_bytes(field, "big", signed=True) if field else kind - 8)
            yield numbers[1], numbers[0], row[at:]

    def _payload(self, file: BinaryIO, page: memoryview, cell: int) -> memoryview:
        (size, _), at = _varints(page, cell, 2)
        most, least = self._usable - 35, (self._usable - 12) * 32 // 255 - 23
        if size <= most:
            return page[at : at + size]
        if size > MAX_BLOCK_BYTES:
            raise Garbled
        local = least + (size - least) % (self._usable - 4)
        local = local if local <= most else least
        row, (following,) = bytearray(page[at : at + local]), struct.unpack_from(">I", page, at + local)
        while len(row) < size:
            start = (following - 1) * self._page_size
            if not following or len(overflow := read_span(file, start, start + self._usable)) < self._usable:
                raise Garbled
            (following,) = struct.unpack_from(">I", overflow)
            row += overflow[4 : 4 + size - len(row)]
        return memoryview(row)


def _connect(path: Path) -> sqlite3.Connection:
    """Read-only. `immutable` leaves no files behind, but would miss the messages in a write-ahead log."""
    logged = path.with_name(f"{path.name}-wal").exists()
    database = sqlite3.connect(f"{path.resolve().as_uri()}?{'mode=ro' if logged else 'immutable=1'}", uri=True)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BLOCK_BYTES)
    # A view in place of a table would be a query of the file's own, which need never end.
    database.set_authorizer(lambda *access: sqlite3.SQLITE_DENY if access[4] else sqlite3.SQLITE_OK)
    return database


def _varints(data: memoryview, at: int, count: int) -> tuple[list[int], int]:
    """Some variable-length integers, and the offset after them."""
    values = []
    for _ in range(count):
        value, more = 0, True
        while more:
            value, more, at = value << 7 | data[at] & 0x7F, data[at] > 0x7F, at + 1
        values.append(value)
    return values, at
