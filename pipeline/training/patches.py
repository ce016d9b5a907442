"""Random patches from the cache. Patch number n depends only on n and the seed, so a run resumes exactly."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from monai.transforms import Compose
from torch.nn import functional
from torch.utils.data import Dataset, Sampler

from data_prep.errors import InputError
from pipeline.geometry.grid import resize_volume
from pipeline.geometry.windows import get_neighbor_indices, get_plane_orders
from pipeline.model.plan import Plan, Stage
from pipeline.runtime.devices import get_world_size
from pipeline.training.cache import MappedDataset

if TYPE_CHECKING:
    from pipeline.training.handlers.learning_rate import LearningRateHandler


class PatchSampler(Sampler[list[int]]):
    """This process's batches of patch indices, from the step at which ``schedule`` stands when iteration begins."""

    def __init__(self, schedule: LearningRateHandler, patches: PatchDataset) -> None:
        self.schedule, self.patches = schedule, patches

    def __iter__(self) -> Iterator[list[int]]:
        world_size, rank, batch_size = get_world_size(), int(os.environ.get("RANK", 0)), self.patches.stage.batch_size
        indices = itertools.count(self.schedule.step * batch_size * world_size + rank, world_size)
        return map(list, itertools.batched(indices, batch_size, strict=True))


class Proposals(NamedTuple):
    """What a cascade's first stage gave for one case.

    Attributes:
        path: The ``.npy`` file of its probabilities.
        points: Voxels on the last stage's grid, from each proposed region, true or false.
    """

    path: Path
    points: np.ndarray


def _permute_axes(case: dict[str, np.ndarray], order: list[int]) -> dict[str, np.ndarray]:
    """The case with its axes in this order. No voxel is read."""
    axes = [0, *(axis + 1 for axis in order)]
    return {key: array[:, axes] if key == "points" else array.transpose(axes) for key, array in case.items()}


class PatchDataset(Dataset):
    """Positions a patch, rotates and zooms it in the one interpolation that crops it, and then applies ``transform``.

    A patch has ``image`` and, with a channel for each of the network's outputs, ``label``. That is interpolated too,
    since nearest neighbours would fragment thin vessels. A 3D patch is rotated and zoomed within its slices.

    Args:
        rotate_degrees: The largest rotation in either direction.
        zoom: The largest factor of zoom, in or out.
        warp_probability: The fraction of patches that are rotated and zoomed. The rest are not blurred.
        mirror: Which of the grid's slice, row and column axes may be mirrored.
    """

    def __init__(
        self,
        cases: MappedDataset,
        plan: Plan,
        *,
        seed: int,
        rotate_degrees: float,
        zoom: float,
        warp_probability: float,
        mirror: list[int],
        transform: Compose,
    ) -> None:
        self.cases, self.plan, self.seed, self.transform = cases, plan, seed, transform
        self.max_angle, self.zoom = math.radians(rotate_degrees), zoom
        self.warp_probability, self.mirror = warp_probability, mirror
        self.select_stage(plan.stage, cases)

    def select_stage(self, stage: Stage, cases: MappedDataset, proposals: Sequence[Proposals] = ()) -> None:
        """Sample for ``stage`` from ``cases``. With ``proposals``, patches that are not on a label lie on those."""
        self.stage, self.cases, self.proposals = stage, cases, proposals
        self.orders = get_plane_orders(stage.all_planes)
        self.labelled_indices = [index for index in range(len(cases)) if len(cases.map_arrays(index)["points"])]
        if not self.labelled_indices:
            raise InputError("No training case holds a label: the labelled ones are all validation or test cases.")
        rows, columns = (torch.arange(size) - (size - 1) / 2 for size in stage.patch_size[-2:])
        self.offsets = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1)

    def __getitem__(self, index: int) -> dict[str, Any]:
        random = np.random.default_rng([self.seed, index])
        is_foreground = random.random() < self.stage.foreground_share
        case_index = int(random.choice(self.labelled_indices if is_foreground else len(self.cases)))
        order = self.orders[random.integers(len(self.orders))]
        case = _permute_axes(self.cases.map_arrays(case_index), order)
        proposals = self.proposals[case_index] if self.proposals else None
        if is_foreground:
            points = case["points"]
            points = points[points[:, 0] == random.choice(np.flatnonzero(np.bincount(points[:, 0]))), 1:]
        else:
            points = proposals.points if proposals else np.empty((0, 3))
        slice_indices, centre = self._sample_position(case["image"].shape[1:], points, random)
        mirrored = [order.index(axis) for axis in self.mirror if random.random() < 0.5]
        matrix = np.diag([-1.0 if axis in mirrored else 1.0 for axis in (1, 2)])
        if random.random() < self.warp_probability:
            angle, zoom = random.uniform(-self.max_angle, self.max_angle), self.zoom ** random.uniform(-1, 1)
            matrix = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) @ matrix
        slice_indices = slice_indices[::-1] if 0 in mirrored else slice_indices
        image, prior, label = self._crop_patch(case, proposals, slice_indices, centre, matrix, random)
        patch = self.transform.set_random_state(seed=int(random.integers(1 << 31)))({"image": image, "label": label})
        patch = {key: torch.as_tensor(value).as_subclass(torch.Tensor) for key, value in patch.items()}
        return patch | {"image": torch.cat([patch["image"], prior])}

    def _sample_position(
        self, shape: Sequence[int], points: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A patch's slices, and a centre that puts it on whole pixels. It holds one of ``points``, if there are any."""
        size = np.array(self.stage.patch_size)
        # Patches overhang the edge a little, as padded windows do in inference.
        low, high = np.sort([0 * size, shape[-len(size) :] - size], axis=0) + np.outer([-1, 1], size // 8)
        if len(points):
            point = points[random.integers(len(points))]
            index = point[0]
            corner = np.clip(point[-len(size) :] - size * random.uniform(0.1, 0.9, len(size)), low, high).round()
        else:
            index, corner = random.integers(shape[0]), np.round(random.uniform(low, high))
        if len(size) == 3:
            slice_indices = int(corner[0]) + np.arange(size[0])
        else:
            slice_indices = get_neighbor_indices(torch.tensor(int(index)), self.stage.context, shape[0]).numpy()
        return slice_indices, (corner + (size - 1) / 2)[-2:]

    def _crop_patch(
        self,
        case: dict[str, np.ndarray],
        proposals: Proposals | None,
        slice_indices: np.ndarray,
        centre: np.ndarray,
        matrix: np.ndarray,
        random: np.random.Generator,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The image, the first stage's probabilities and the label. All are 0 outside the scan."""
        half_extent = np.abs(matrix) @ self.stage.patch_size[-2:] / 2 + 1
        slice_count, *shape = case["image"].shape[1:]
        start = np.clip(np.floor(centre - half_extent), 0, np.subtract(shape, 1)).astype(int)
        stop = np.clip(np.ceil(centre + half_extent), start + 1, shape).astype(int)
        indices = slice_indices.clip(0, slice_count - 1)
        box = (slice(indices.min(), indices.max() + 1), slice(start[0], stop[0]), slice(start[1], stop[1]))
        image, mask = (torch.from_numpy(case[key][:, *box]) for key in ("image", "label"))
        prior = self._crop_prior(proposals, case["image"].shape[1:], box, random) if proposals else image[:0]
        is_3d, offsets = self.stage.spatial_dims == 3, torch.from_numpy(indices - indices.min())
        label_values = torch.arange(1, len(self.plan.labels) + 1, dtype=torch.uint8)[:, None, None, None]
        label = mask[:, offsets if is_3d else offsets[len(offsets) // 2, None]] == label_values
        parts = [part.flatten(0, 1) for part in (image[:, offsets].float(), prior[:, offsets], label)]

        to_unit = 2 / (stop - start)  # grid_sample takes (x, y), from -1 to 1 across the box.
        linear, shift = (matrix.T * to_unit)[:, ::-1], ((centre - start + 0.5) * to_unit - 1)[::-1]
        grid = self.offsets @ torch.tensor(linear.copy(), dtype=torch.float32) + torch.tensor(shift.copy()).float()
        patch = functional.grid_sample(torch.cat(parts)[None], grid[None], align_corners=False)[0]
        if is_3d:
            patch = patch.unflatten(0, (-1, len(indices))) * torch.from_numpy(indices == slice_indices)[:, None, None]
        image, prior, label = patch.split([len(part) // (len(indices) if is_3d else 1) for part in parts])
        if len(label) > 1:
            label = torch.cat([(1 - label.sum(0, keepdim=True)).clamp(min=0), label])
        return image, prior, label

    def _crop_prior(
        self, proposals: Proposals, shape: Sequence[int], box: Sequence[slice], random: np.random.Generator
    ) -> torch.Tensor:
        """The first stage's probabilities in ``box``, translated at random by up to ``stage.prior_shift``."""
        if self.stage.prior_shift:
            start, stop = np.array([(part.start, part.stop) for part in box]).T
            offset = np.round(random.uniform(-1, 1, 3) * self.stage.prior_shift / self.stage.spacing).astype(int)
            offset = np.clip(offset, -start, shape - stop)
            box = list(map(slice, start + offset, stop + offset, strict=True))
        return resize_volume(torch.from_numpy(np.load(proposals.path, "c")), shape, box)
