"""A metric as numbers for each image that can be summed, which makes resampling cheap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Statistics:
    rows: np.ndarray
    """(images, numbers)."""
    aggregate: Callable[[np.ndarray], np.ndarray]
    """Maps sums of rows (sets, numbers) to each set's score."""

    @classmethod
    def percent(cls, parts: Sequence[Any], wholes: Sequence[Any] | None = None) -> "Statistics":
        """The sum of `parts` in percent of the sum of `wholes`, or of the number of images."""
        rows = np.array([parts, [1] * len(parts) if wholes is None else wholes], float).T
        return cls(rows, lambda sums: 100 * sums[:, 0] / np.maximum(sums[:, 1], 1))

    @classmethod
    def mean(cls, values: Sequence[float]) -> "Statistics":
        return cls(np.array([values, [1] * len(values)], float).T, lambda sums: sums[:, 0] / sums[:, 1])

    @property
    def score(self) -> float:
        return float(self.aggregate(self.rows.sum(axis=0, keepdims=True))[0])

    @property
    def by_image(self) -> np.ndarray:
        return self.aggregate(self.rows)
