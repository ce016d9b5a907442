"""Resampling from a scan's grid to the network's and back, once each way and a few slices at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from nibabel import orientations
from torch.nn import functional

from data_prep.errors import InputError
from data_prep.io.limits import MAX_VOXELS
from data_prep.scan import Scan

# Resampling blurs, so an axis whose step is this near the plan's is not resampled. Slices, rows, columns.
_SPACING_TOLERANCE = (0.2, 0.05, 0.05)
_CHUNK_VOXELS = 1 << 21
# Bounds the interpolation weights of a chunk, whose number is quadratic in its slice count.
_CHUNK_SLICES = 1024
_RESIZED_SLICES = 16


class Grid:
    """The network's grid for one scan: ``(slices, rows, columns)`` over the same box. A photo is one slice.

    Args:
        scan: The source.
        axes: Where the three axes point, such as ``SPL``. Sources without geometry keep their own order.
        spacing: The target step along them; None keeps the source's.
            A CT or MR volume that records no spacing is not resampled.
        scale: How much a photo or a stack of windowed images is enlarged first.
    """

    def __init__(self, scan: Scan, axes: str, spacing: Sequence[float] | None = None, scale: float = 1.0) -> None:
        self._is_2d = scan.spatial_dims == 2
        self._scan_shape = scan.shape
        if scan.modality in ("photo", "slices"):
            self._order, self._flipped = ([2, 0, 1] if self._is_2d else [2, 1, 0]), []
            self.source_spacing = [1.0, scale, scale]
        else:
            orientation = orientations.ornt_transform(
                orientations.io_orientation(scan.affine), orientations.axcodes2ornt(axes)
            )
            self._order = np.argsort(orientation[:, 0]).tolist()
            self._flipped = [axis for axis, source in enumerate(self._order) if orientation[source, 1] < 0]
            if scan.spacing is None:
                self.source_spacing = list(spacing or (1.0, 1.0, 1.0))
            else:
                self.source_spacing = [scan.spacing[axis] for axis in self._order]
        self.source_shape = tuple((*scan.shape, 1)[axis] for axis in self._order)
        steps = zip(self.source_spacing, spacing or self.source_spacing, strict=True)
        zooms = [source / target for source, target in steps]
        self.shape = tuple(
            size if abs(zoom - 1) <= tolerance else max(1, round(size * zoom))
            for size, zoom, tolerance in zip(self.source_shape, zooms, _SPACING_TOLERANCE, strict=True)
        )
        if np.prod(self.shape, dtype=float) > MAX_VOXELS:
            source_steps = " x ".join(f"{step:.4g}" for step in self.source_spacing)
            remedy = f"Check that its spacing of {source_steps} is in millimetres" if scan.spacing else "Check --scale"
            raise InputError(
                f"At the model's spacing this image would have {'x'.join(map(str, self.shape))} voxels, over the limit "
                f"of {MAX_VOXELS:,}. {remedy}, or crop it."
            )

    def compute_affine(self, source: np.ndarray) -> np.ndarray:
        """From this grid's indices to the world, given the same for the source."""
        to_source = np.zeros((4, 4))
        to_source[3, 3] = 1
        for axis, (index, size, new) in enumerate(zip(self._order, self.source_shape, self.shape, strict=True)):
            step = size / new
            flipped = axis in self._flipped
            to_source[index, axis] = -step if flipped else step
            to_source[index, 3] = size - 1 - (step - 1) / 2 if flipped else (step - 1) / 2
        return source @ to_source

    def view(self, array: np.ndarray) -> np.ndarray:
        """One channel of the source with this grid's axes, without a copy."""
        return np.flip((array[..., None] if self._is_2d else array).transpose(self._order), tuple(self._flipped))

    def resample(self, array: np.ndarray, *, floor: float | None = None, dtype: torch.dtype) -> torch.Tensor:
        """One channel of the source on this grid. Coarser steps average, so that noise and fine lines do not alias."""
        source = self.view(array)
        result = torch.empty(self.shape, dtype=dtype)
        for chunk in self._split_chunks(self.shape[0], len(source) / self.shape[0]):
            input_slices, weights = _compute_interpolation_weights(len(source), self.shape[0], chunk)
            slab = torch.from_numpy(source[input_slices].astype(np.float32, order="C"))
            if floor is not None:
                slab.clamp_(min=floor)
            if len(source) != self.shape[0]:
                slab = torch.tensordot(weights, slab, 1)
            result[chunk] = resize_planes(slab, self.shape[1:])
        return result

    def resample_mask(self, mask: np.ndarray, labels: int) -> torch.Tensor:
        """A mask on this grid, where each voxel takes the label that covers most of it."""
        if self.shape == self.source_shape:
            return torch.from_numpy(self.view(mask).astype(np.uint8, order="C"))
        coverage = [self.resample(mask == label, dtype=torch.float16) for label in range(1, labels + 1)]
        return threshold_probabilities(torch.stack(coverage), 0.5)

    def restore_mask(self, probabilities: torch.Tensor, threshold: float) -> np.ndarray:
        """The mask on the source's grid, from ``(labels, *self.shape)`` probabilities."""
        mask = np.zeros(self._scan_shape, np.uint8, order="C" if self._is_2d else "F")
        target = self.view(mask)
        for chunk, slab in self._interpolate_slices(probabilities):
            # Interpolation never exceeds its inputs, so a slice that stays under the threshold here is empty there.
            for index in (slab.sum(0).amax((1, 2)) > threshold).nonzero().flatten().tolist():
                target[chunk][index] = threshold_probabilities(
                    resize_planes(slab[:, index], self.source_shape[1:]), threshold
                ).numpy()
        return mask

    def restore_probabilities(self, probabilities: torch.Tensor) -> np.ndarray:
        """``(labels, *scan.shape)`` on the source's grid, with 255 for certain."""
        restored = np.zeros((len(probabilities), *self._scan_shape), np.uint8)
        for chunk, slab in self._interpolate_slices(probabilities):
            for label, values in zip(restored, slab, strict=True):
                self.view(label)[chunk] = (resize_planes(values, self.source_shape[1:]) * 255).round_().byte().numpy()
        return restored

    def _interpolate_slices(self, values: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        for chunk in self._split_chunks(self.source_shape[0], 1):
            input_slices, weights = _compute_interpolation_weights(self.shape[0], self.source_shape[0], chunk)
            yield chunk, torch.einsum("oi,cihw->cohw", weights, values[:, input_slices].float().contiguous())

    def _split_chunks(self, count: int, source_slices_per_slice: float) -> Iterator[slice]:
        slice_voxels = max(float(np.prod(self.source_shape[1:])), _CHUNK_VOXELS / _CHUNK_SLICES)
        size = max(1, int(_CHUNK_VOXELS / (slice_voxels * max(1, source_slices_per_slice))))
        return (slice(start, min(start + size, count)) for start in range(0, count, size))


def threshold_probabilities(probabilities: torch.Tensor, threshold: float) -> torch.Tensor:
    """The likeliest label wherever all labels together pass the threshold. Background is not among the channels."""
    if len(probabilities) == 1:
        return (probabilities[0] > threshold).byte()
    return (probabilities.max(0).indices + 1).byte() * (probabilities.sum(0) > threshold)


def resize_planes(planes: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Each of a stack of planes at another size, interpolated or averaged."""
    if planes.shape[1:] == tuple(size):
        return planes
    shrinks = any(new < old for new, old in zip(size, planes.shape[1:], strict=True))
    return functional.interpolate(planes[None], tuple(size), mode="bilinear", antialias=shrinks)[0]


def resize_volume(volume: torch.Tensor, shape: Sequence[int], box: Sequence[slice] | None = None) -> torch.Tensor:
    """``(channels, slices, rows, columns)`` interpolated or averaged to ``shape``. Only ``box`` of that is computed."""
    box = box or [slice(0, size) for size in shape]
    (rows, row_weights), (columns, column_weights) = (
        _compute_interpolation_weights(*axis) for axis in zip(volume.shape[2:], shape[1:], box[1:], strict=True)
    )
    slabs = []
    for start in range(box[0].start, box[0].stop, _RESIZED_SLICES):
        chunk = slice(start, min(start + _RESIZED_SLICES, box[0].stop))
        slices, weights = _compute_interpolation_weights(volume.shape[1], shape[0], chunk)
        slab = volume[:, slices, rows, columns].float()
        slabs.append(row_weights @ (weights @ slab.flatten(2)).unflatten(2, slab.shape[2:]) @ column_weights.T)
    return torch.cat(slabs, 1)


def zoom_volume(volume: torch.Tensor, zoom: Sequence[float]) -> torch.Tensor:
    """``resize_volume`` by a factor for each axis."""
    shape = [max(1, round(size * factor)) for size, factor in zip(volume.shape[1:], zoom, strict=True)]
    return resize_volume(volume.as_subclass(torch.Tensor), shape)


def _compute_interpolation_weights(old: int, new: int, chunk: slice) -> tuple[slice, torch.Tensor]:
    """The input slices that the output slices in ``chunk`` depend on, and their ``(outputs, inputs)`` weights.

    Interpolation from ``old`` to ``new`` slices is linear, and widened to the new step where that is coarser.
    """
    centres = (torch.arange(chunk.start, chunk.stop, dtype=torch.float64) + 0.5) * old / new - 0.5
    radius = max(1, old / new)
    inputs = torch.arange(max(0, int(centres[0] - radius)), min(old, int(centres[-1] + radius) + 2))
    weights = (1 - (centres[:, None] - inputs).abs() / radius).clamp(min=0)
    weights = (weights / weights.sum(1, keepdim=True)).float()
    used = weights.any(0)
    return slice(int(inputs[used][0]), int(inputs[used][-1]) + 1), weights[:, used]
