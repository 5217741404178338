"""Summaries that take the same memory however much goes into them."""

from collections import Counter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from groot_thor_ros.core.types import Array

T = TypeVar("T")
_BINS_AN_OCTAVE = 64
_OCTAVES = (-32, 24)


class Moment(NamedTuple):
    episode: int
    time: float
    """Seconds from the start of the episode, or of its bag."""


class Errors:
    """Mean squared and mean absolute error of each column. NaN stands for a value that was not recorded."""

    def __init__(self, width: int) -> None:
        self.count, self.absolute, self.squared = np.zeros((3, width))

    def add(self, errors: Array) -> None:
        self.count += (~np.isnan(errors)).sum(axis=0)
        self.absolute += np.nansum(np.abs(errors), axis=0)
        self.squared += np.nansum(errors * errors, axis=0)

    def summary(self, column: int | slice = slice(None)) -> dict[str, float | None]:
        count = np.sum(self.count[column])
        sums = {"mse": self.squared, "mae": self.absolute}
        return {name: float(np.sum(total[column]) / count) if count else None for name, total in sums.items()}


class Distribution:
    """Mean, percentiles and maximum of each column of magnitudes. A percentile is at most 1.1% too high."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.total, self.most = np.zeros((2, width))
        self._bins = np.zeros((width, (_OCTAVES[1] - _OCTAVES[0]) * _BINS_AN_OCTAVE + 1), np.int64)

    def add(self, rows: Array) -> None:
        self.count += len(rows)
        self.total += rows.sum(axis=0)
        self.most = np.maximum(self.most, rows.max(axis=0))
        octaves = np.log2(np.clip(rows, 2.0 ** _OCTAVES[0], 2.0 ** _OCTAVES[1])) - _OCTAVES[0]
        np.add.at(self._bins, (np.arange(rows.shape[1]), np.ceil(octaves * _BINS_AN_OCTAVE).astype(int)), 1)

    def percentile(self, percent: float, column: int) -> float:
        index = int(np.searchsorted(self._bins[column].cumsum(), self.count * percent / 100))
        return min(2 ** (index / _BINS_AN_OCTAVE + _OCTAVES[0]), float(self.most[column])) if index else 0.0


class Difference:
    """Between two series of chunks."""

    def __init__(self, width: int) -> None:
        self.chunks = 0
        self.sizes = Distribution(width)
        self._worst_at: list[Moment | None] = [None] * width
        self._products = np.zeros((3, width))
        self._cosines, self._least_cosine = 0.0, 1.0

    def add(self, first: Array, second: Array, moment: Moment) -> Array:
        """Returns the absolute differences."""
        sizes = np.abs(first - second)
        for column in np.flatnonzero((sizes.max(axis=0) > self.sizes.most) | (self.chunks == 0)):
            self._worst_at[column] = moment
        self.sizes.add(sizes)
        products = np.array([first * second, first * first, second * second]).sum(axis=1)
        self._products += products
        cosine = _cosine(*products.sum(axis=1))
        self.chunks, self._cosines = self.chunks + 1, self._cosines + cosine
        self._least_cosine = min(self._least_cosine, cosine)
        return sizes

    def of_joint(self, column: int) -> dict[str, Any]:
        return {
            "cosine": _cosine(*self._products[:, column]),
            "mean": float(self.sizes.total[column] / self.sizes.count),
            "p99": self.sizes.percentile(99, column),
            **self._worst(column),
        }

    def overall(self) -> dict[str, Any]:
        return {
            "cosine": self._cosines / self.chunks,
            "least_cosine": self._least_cosine,
            "l1": float(self.sizes.total.mean() / self.sizes.count),
            **self._worst(int(self.sizes.most.argmax())),
        }

    def _worst(self, column: int) -> dict[str, Any]:
        moment = self._worst_at[column]
        return {"worst": float(self.sizes.most[column]), "worst_at": moment and moment._asdict()}


def _cosine(product: float, first: float, second: float) -> float:
    return float(np.clip(product / np.sqrt(first * second), -1, 1)) if first and second else float(first == second)


class Thinned(Generic[T]):
    """Evenly spaced items of a series: all of them, or between half of `limit` and `limit`."""

    def __init__(self, limit: int) -> None:
        self.items: list[T] = []
        self._limit, self._stride, self._seen = limit, 1, 0

    def add(self, item: T) -> None:
        if self._seen % self._stride == 0:
            self.items.append(item)
            if len(self.items) > self._limit:
                self.items, self._stride = self.items[::2], 2 * self._stride
        self._seen += 1


class Peaks:
    """(time, value) points of a series, thinned so that no peak is lost."""

    def __init__(self, limit: int) -> None:
        self.points: list[tuple[float, float]] = []
        self._limit, self._stride, self._seen = limit, 1, 0

    def add(self, time: float, value: float) -> None:
        if self._seen % self._stride == 0 and len(self.points) >= self._limit:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points, self._stride = [max(pair, key=lambda point: point[1]) for pair in pairs], 2 * self._stride
        if self._seen % self._stride == 0:
            self.points.append((time, value))
        elif value > self.points[-1][1]:
            self.points[-1] = time, value
        self._seen += 1


class FrameCount:
    """A camera's frames, and those missing between them by its usual rate."""

    def __init__(self) -> None:
        self.received = 0
        self._last: int | None = None
        self._intervals: Counter[float] = Counter()

    def add(self, stamp: int) -> None:
        if self._last is not None and stamp > self._last:
            self._intervals[float(f"{stamp - self._last:.3g}")] += 1
        self.received, self._last = self.received + 1, stamp

    @property
    def dropped(self) -> int:
        if not self._intervals:
            return 0
        lengths, counts = np.array(sorted(self._intervals.items())).T
        usual = lengths[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
        # A frame that is only late makes one interval long and the next one short.
        return max(int(((np.round(lengths / usual) - 1) * counts).sum()), 0)
