"""Connected components: of a volume on its run-length encoding, of a 2D mask, and of a graph.

Labelling a whole CT voxel by voxel takes seconds and four bytes per voxel. On runs, time and memory are proportional
to the surface of the foreground.
"""

from dataclasses import dataclass

import numpy as np

_VOXELS_PER_CHUNK = 1 << 21


@dataclass(frozen=True)
class Runs:
    """The runs ``mask[plane, row, start:stop]`` of equal non-zero labels, in index order."""

    plane: np.ndarray
    row: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    label: np.ndarray

    def __getitem__(self, selection: np.ndarray | slice) -> Runs:
        return Runs(
            self.plane[selection],
            self.row[selection],
            self.start[selection],
            self.stop[selection],
            self.label[selection],
        )

    @property
    def length(self) -> np.ndarray:
        return self.stop - self.start

    def get_voxel_indices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The plane, row and column of every voxel."""
        run, column = expand_ranges(self.start, self.stop)
        return self.plane[run], self.row[run], column


def expand_ranges(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Enumerate all ranges ``start[n]:stop[n]``. Returns ``n`` and the value of each element."""
    length = stop - start
    range_index = np.repeat(np.arange(len(start)), length)
    return range_index, np.arange(len(range_index)) + (stop - np.cumsum(length))[range_index]


def find_runs(mask: np.ndarray) -> Runs:
    _, rows, columns = mask.shape
    occupied = np.flatnonzero(mask.max(axis=(1, 2)))
    step = max(1, _VOXELS_PER_CHUNK // (rows * columns))
    # A background column before each row ends every run within its row.
    padded = np.zeros(step * rows * (columns + 1) + 1, mask.dtype)
    chunks = [np.zeros((5, 0), np.int64)]
    for first in range(0, len(occupied), step):
        planes = occupied[first : first + step]
        flat = padded[: len(planes) * rows * (columns + 1) + 1]
        for target, plane in zip(flat[:-1].reshape(-1, rows, columns + 1), planes, strict=True):
            target[:, 1:] = mask[plane]
        changes = np.flatnonzero(flat[1:] != flat[:-1])
        labels = flat[changes + 1]
        foreground = np.flatnonzero(labels)
        line, start = np.divmod(changes[foreground], columns + 1)
        stop = start + changes[foreground + 1] - changes[foreground]
        chunks.append(np.stack([planes[line // rows], line % rows, start, stop, labels[foreground]]))
    return Runs(*np.concatenate(chunks, axis=1))


def label_runs(runs: Runs) -> np.ndarray:
    """The connected component of each run, numbered from 0. Voxels of equal label are 26-connected."""
    row_step = int(runs.stop.max(initial=0)) + 2
    plane_step = row_step * (int(runs.row.max(initial=0)) + 2)
    line = runs.plane * plane_step + runs.row * row_step
    starts, stops = line + runs.start, line + runs.stop
    pairs = []
    for offset in (row_step, plane_step - row_step, plane_step, plane_step + row_step):
        run, neighbour = expand_ranges(
            np.searchsorted(stops, starts + offset), np.searchsorted(starts, stops + offset, "right")
        )
        pairs.append(np.stack([run, neighbour])[:, runs.label[run] == runs.label[neighbour]])
    return label_graph(len(starts), np.concatenate(pairs, axis=1))


def label_pixels(mask: np.ndarray, *, diagonal: bool = False) -> np.ndarray:
    """The 4-connected components of a 2D mask (8-connected with ``diagonal``), numbered from 1 in raster order."""
    from scipy import ndimage

    return ndimage.label(mask, np.ones((3, 3)) if diagonal else None)[0]


def label_graph(node_count: int, edges: np.ndarray) -> np.ndarray:
    """The connected component of each of ``node_count`` nodes, given ``edges`` of shape (2, n)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1], bool), (edges[0], edges[1])), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]
