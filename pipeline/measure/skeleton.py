"""The centre lines of vessels as a graph of pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.geometry.runs import label_graph

# Enough to flatten the pixel staircase, which adds up to 8% to a length. It shortens an arc of radius 20 by 0.5%.
_SMOOTHING_PASSES = 6


@dataclass(frozen=True)
class Branches:
    """The centre line segments between junctions and end points. Closed rings, which have neither, are excluded.

    Attributes:
        ends: The two end points of each branch, as (2, branches).
        length: The arc length of each branch.
        edge_branch: The branch index of each of the skeleton's edges, or -1 on a ring.
    """

    ends: np.ndarray
    length: np.ndarray
    edge_branch: np.ndarray


@dataclass(frozen=True)
class Skeleton:
    """Lines one pixel wide, as arrays over their points, so that no step loops over branches.

    Attributes:
        pixels: The (row, column) of each point, as (points, 2).
        edges: Pairs of neighbouring points, as (2, edges).
        radius: The distance from each point to the nearest background pixel.
    """

    pixels: np.ndarray
    edges: np.ndarray
    radius: np.ndarray

    @classmethod
    def from_mask(cls, vessels: np.ndarray) -> Skeleton:
        """Skeletonize a boolean mask that has a border of background."""
        from scipy.spatial import KDTree
        from skimage.morphology import skeletonize

        columns = vessels.shape[1]
        # The default method is faster, but erodes some diagonal vessels to a single point.
        line = skeletonize(vessels, method="lee").ravel()
        indices = np.flatnonzero(line)
        right, below, left = line[indices + 1], line[indices + columns], line[indices - 1]
        # A diagonal edge is added only where no two axial edges replace it, or every corner would be a junction.
        steps = {
            1: right,
            columns: below,
            columns + 1: line[indices + columns + 1] & ~right & ~below,
            columns - 1: line[indices + columns - 1] & ~left & ~below,
        }
        edges = [
            np.stack([np.flatnonzero(linked), np.searchsorted(indices, indices[linked] + step)])
            for step, linked in steps.items()
        ]
        pixels = np.stack(np.divmod(indices, columns), axis=1)

        dilated = np.zeros_like(vessels)
        dilated[1:] |= vessels[:-1]
        dilated[:-1] |= vessels[1:]
        dilated[:, 1:] |= vessels[:, :-1]
        dilated[:, :-1] |= vessels[:, 1:]
        # A distance transform of the whole image would cost time and memory for every pixel.
        background = np.stack(np.divmod(np.flatnonzero(dilated & ~vessels), columns), axis=1)
        radius = KDTree(background, balanced_tree=False, compact_nodes=False).query(pixels)[0]
        return cls(pixels, np.concatenate(edges, axis=1), radius)._prune_spurs()

    @cached_property
    def degree(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=len(self.pixels))

    @cached_property
    def neighbours(self) -> np.ndarray:
        """The points before and after each, as (2, points). An end point is its own missing neighbour."""
        indices = np.arange(len(self.pixels))
        before, after = indices.copy(), indices.copy()
        source, target = self.edges.ravel(), self.edges[::-1].ravel()
        before[source] = target
        is_second = target != before[source]
        after[source[is_second]] = target[is_second]
        return np.stack([before, after])

    @cached_property
    def points(self) -> np.ndarray:
        """Positions without the pixel staircase, as complex numbers: row + 1j * column."""
        return self.smooth_values(self.pixels @ np.array([1, 1j]))

    @cached_property
    def edge_length(self) -> np.ndarray:
        first, is_second = self.points[self.edges]
        return abs(first - is_second)

    @property
    def point_length(self) -> np.ndarray:
        """The arc length assigned to each point: half of each adjacent edge."""
        return np.bincount(self.edges.ravel(), np.tile(self.edge_length / 2, 2), len(self.pixels))

    def smooth_values(self, values: np.ndarray) -> np.ndarray:
        """Smooth per-point ``values`` along each branch. Junctions and end points are unchanged."""
        before, after = np.where(self.degree == 2, self.neighbours, np.arange(len(values)))
        for _ in range(_SMOOTHING_PASSES):
            values = (values + values[before] + values[after]) * (1 / 3)
        return values

    @cached_property
    def branches(self) -> Branches:
        # Each edge has two half-edges. Edges that meet at a point of degree 2 belong to one branch.
        point, edge = self.edges.ravel(), np.tile(np.arange(self.edges.shape[1]), 2)
        is_interior = self.degree[point] == 2
        joined = edge[is_interior][np.argsort(point[is_interior], kind="stable")].reshape(-1, 2).T
        chain = label_graph(self.edges.shape[1], joined)
        end_chains = chain[edge[~is_interior]]
        order = np.argsort(end_chains, kind="stable")
        open_chains = end_chains[order][::2]
        branch_index = np.full(len(chain), -1)
        branch_index[open_chains] = np.arange(len(open_chains))
        return Branches(
            ends=point[~is_interior][order].reshape(-1, 2).T,
            length=np.bincount(chain, self.edge_length)[open_chains],
            edge_branch=branch_index[chain],
        )

    @cached_property
    def junctions(self) -> np.ndarray:
        """One point index for each junction of three or more branches."""
        ends, length = self.branches.ends, self.branches.length
        # Thinning splits a crossing into junctions that lie within each other's vessel radius.
        is_internal = (self.degree[ends] > 2).all(axis=0) & (length <= self.radius[ends].sum(axis=0))
        cluster = label_graph(len(self.pixels), ends[:, is_internal])
        junctions = np.flatnonzero(self.degree > 2)
        return junctions[np.unique(cluster[junctions], return_index=True)[1]]

    def _prune_spurs(self) -> Skeleton:
        """Remove the spurs that thinning creates towards corners and bumps, which barely exceed the vessel's radius."""
        ends, length = self.branches.ends, self.branches.length
        degree = self.degree[ends]
        is_spur = (degree.min(axis=0) == 1) & (degree.max(axis=0) > 2) & (length <= 1.5 * self.radius[ends].max(axis=0))
        edges = self.edges[:, ~np.append(is_spur, False)[self.branches.edge_branch]]
        is_kept = np.bincount(edges.ravel(), minlength=len(self.pixels)) > 0
        return Skeleton(self.pixels[is_kept], (np.cumsum(is_kept) - 1)[edges], self.radius[is_kept])
