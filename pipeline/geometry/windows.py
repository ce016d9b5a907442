"""Sliding windows along one axis, and the slices that form one network input."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch


def get_neighbor_indices(centres: torch.Tensor, context: int, count: int) -> torch.Tensor:
    """For each slice, the indices of those that are its input channels. Edge slices are replicated."""
    return (centres[..., None] + torch.arange(-context, context + 1)).clamp(0, count - 1)


def get_plane_orders(all_planes: bool) -> list[list[int]]:
    """For each plane that the network takes, the grid's axes that serve as its slices, rows and columns."""
    return [[0, 1, 2], [1, 0, 2], [2, 0, 1]] if all_planes else [[0, 1, 2]]


class Window(NamedTuple):
    """A window along one axis: its extent in the padded input, the part that is kept, and that part's extent."""

    input_slice: slice
    crop_slice: slice
    output_slice: slice


def compute_windows(
    length: int, *, min_size: int, max_size: int, overlap: int, multiple: int
) -> tuple[list[Window], list[int]]:
    """The fewest and smallest equal windows that cover ``length``, and the padding before and after that they need."""
    count = max(1, math.ceil((length - overlap) / (max_size - overlap)))
    size = multiple * math.ceil(max(min_size, (length + (count - 1) * overlap) / count) / multiple)
    padding = max(0, size - length)
    before = padding // 2
    starts = [round(index * (length + padding - size) / max(1, count - 1)) for index in range(count)]
    # Each pixel is taken from the window in which it lies deepest.
    boundaries = [before, *((left + size + right) // 2 for left, right in pairwise(starts)), before + length]
    windows = [
        Window(slice(start, start + size), slice(low - start, high - start), slice(low - before, high - before))
        for start, (low, high) in zip(starts, pairwise(boundaries), strict=True)
    ]
    return windows, [before, padding - before]
