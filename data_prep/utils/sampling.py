"""Cheap statistics of large arrays, where a full pass would cost as much as reading the file."""

import math

import numpy as np


def sample_values(array: np.ndarray, count: int = 100_000) -> np.ndarray:
    """Return about ``count`` values or fewer, on a regular lattice over the whole array."""
    step = max(1, math.ceil((array.size / count) ** (1 / array.ndim)))
    # Short axes, such as a photo's colours or a thin stack's slices, are kept whole.
    return array[tuple(slice(None, None, step if size > 4 * step else 1) for size in array.shape)].ravel()


def find_values(mask: np.ndarray) -> list[int]:
    """Return the non-zero values in a uint8 mask."""
    flat = mask.ravel(order="K")
    present = np.zeros(256, bool)
    for start in range(0, flat.size, 1 << 20):
        chunk = flat[start : start + (1 << 20)]
        if (maximum := chunk.max()) > 1:
            present[chunk[chunk != 0]] = True
        present[maximum] = True
    return [int(value) for value in np.flatnonzero(present) if value]
