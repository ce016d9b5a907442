"""The boxes in which a cascade's last stage runs."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from pipeline.geometry.components import label_components

type Box = tuple[slice, ...]


def compute_regions(proposed: np.ndarray, shape: Sequence[int], min_size: Sequence[int]) -> list[Box]:
    """Disjoint boxes on a finer grid of ``shape`` that cover all of ``proposed``, with a margin.

    The margin is a quarter of ``min_size``, and no box is smaller than that size unless the grid is.
    """
    scale, size = np.divide(shape, proposed.shape), np.minimum(min_size, shape)
    regions = np.empty((0, 2, 3), int)
    for box in ndimage.find_objects(label_components(proposed)[0]):
        start, stop = np.array([(part.start, part.stop) for part in box]).T * scale
        margin = np.maximum(np.divide(min_size, 4), (size - (stop - start)) / 2)
        start, stop = np.floor(start - margin), np.ceil(stop + margin)
        region = np.array([np.clip(start, 0, shape - size), np.clip(stop, size, shape)], int)
        while (overlaps := ((regions[:, 0] < region[1]) & (region[0] < regions[:, 1])).all(1)).any():
            corners = np.concatenate([region, *regions[overlaps]])
            region, regions = np.array([corners.min(0), corners.max(0)]), regions[~overlaps]
        regions = np.concatenate([regions, region[None]])
    return [tuple(map(slice, start, stop, strict=True)) for start, stop in regions.tolist()]
