"""Sliding-window inference of a 2D or 3D network over a stack of slices."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from monai.inferers import Inferer
from monai.utils import convert_to_tensor
from torch.nn import functional

from data_prep.errors import InputError
from networks.blocks.dimensions import to_channels_last
from pipeline.geometry.windows import Window, compute_windows, get_neighbor_indices, get_plane_orders

# Pixels per call of the network. A CPU is fastest while the maps stay in its cache; a GPU needs large batches.
_BATCH_PIXELS = {"cpu": 80_000, "cuda": 1 << 22}
_OVERLAP = {2: 32, 3: 16}


def compute_probabilities(logits: torch.Tensor) -> torch.Tensor:
    """A channel for each label, without background."""
    return logits.float().sigmoid() if logits.shape[1] == 1 else logits.float().softmax(1)[:, 1:]


class SlabInferer(Inferer):
    """Takes ``(channels, slices, rows, columns)`` or a batch of such; returns each label's probabilities.

    Only the current slices are on the device, so its memory does not grow with the scan. On an out-of-memory error,
    the batch is halved.

    Args:
        patch_size: The size trained on, with three values for a 3D network. Smaller images are padded to it.
        tile_size: The largest window.
        context: Neighbouring slices on each side that the network takes as channels.
        multiples: For each axis of a patch, the number that must divide the network's input size.
        device: Where the network is.
        all_planes: Average the probabilities of slices across each of the three axes.
        overlap: Pixels by which neighbouring windows overlap at least. By default 32, or 16 in 3D.
    """

    def __init__(
        self,
        *,
        patch_size: Sequence[int],
        tile_size: int,
        context: int,
        multiples: Sequence[int],
        device: torch.device | str,
        all_planes: bool = False,
        overlap: int | None = None,
    ) -> None:
        self.patch_size, self.context, self.device = patch_size, context, torch.device(device)
        overlap = overlap or _OVERLAP[len(patch_size)]
        self.layout = {"max_size": max(tile_size, *patch_size, 2 * overlap), "overlap": overlap}
        self.multiples = multiples
        self.orders = get_plane_orders(all_planes)
        self.batch_pixels = _BATCH_PIXELS[self.device.type]

    @torch.no_grad()
    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        images = convert_to_tensor(inputs, track_meta=False)
        if images.ndim == 4:
            return self.predict_image(images, network)
        return torch.stack([self.predict_image(image, network) for image in images])

    def compute_axis_windows(self, *shape: int) -> list[tuple[list[Window], list[int]]]:
        """``compute_windows`` for each axis of a patch, which are the last axes of ``shape``."""
        return [
            compute_windows(size, min_size=patch, multiple=multiple, **self.layout)
            for size, patch, multiple in zip(
                shape[-len(self.patch_size) :], self.patch_size, self.multiples, strict=True
            )
        ]

    def predict_image(self, image: torch.Tensor, network: Callable[..., Any]) -> torch.Tensor:
        """The probabilities of one image, averaged over the planes."""
        mean = self._predict_slices(image, network)
        for count, order in enumerate(self.orders[1:], start=2):
            axes = [0, *(axis + 1 for axis in order)]
            mean.permute(axes).lerp_(self._predict_slices(image.permute(axes).contiguous(), network), 1 / count)
        return mean

    def _predict_slices(self, image: torch.Tensor, network: Callable[..., Any]) -> torch.Tensor:
        *depth, (rows, pad_rows), (columns, pad_columns) = axes = self.compute_axis_windows(*image.shape)
        windows = list(product(rows, columns))
        window_pixels = math.prod(axis_windows[0].input_slice.stop for axis_windows, _ in axes)
        result, done_count = torch.empty(0), 0
        while done_count < image.shape[1]:
            batch = max(1, self.batch_pixels // window_pixels)
            if depth:
                slab, kept = self._crop_volume(image, done_count, *depth[0])
            else:
                slab, kept = self._stack_slices(image, done_count, max(1, batch // len(windows))), slice(None)
            try:
                if self.device.type == "cuda" and slab.is_cpu:
                    slab = slab.pin_memory()
                slab = functional.pad(slab.to(self.device, non_blocking=True), pad_columns + pad_rows)
                stitched = self._stitch_windows(slab, windows, max(1, batch // len(slab)), network)
            except torch.OutOfMemoryError:
                if batch == 1:
                    raise InputError(
                        f"Out of memory on {self.device} for one window. Free memory, or use --device cpu."
                    ) from None
                self.batch_pixels = batch // 2 * window_pixels
                continue
            stitched = stitched[0, :, kept] if depth else stitched.transpose(0, 1)
            if not done_count:
                result = torch.empty((len(stitched), *image.shape[1:]), dtype=torch.float16)
            result[:, done_count : done_count + stitched.shape[1]] = stitched
            done_count += stitched.shape[1]
        return result

    def _stack_slices(self, image: torch.Tensor, start: int, count: int) -> torch.Tensor:
        """A batch of up to ``count`` slices from ``start``, each with its neighbours as channels."""
        centres = torch.arange(start, min(image.shape[1], start + count))
        indices = get_neighbor_indices(centres, self.context, image.shape[1]).to(image.device)
        return image[:, indices].transpose(0, 1).flatten(1, 2)

    @staticmethod
    def _crop_volume(
        image: torch.Tensor, start: int, windows: list[Window], padding: list[int]
    ) -> tuple[torch.Tensor, slice]:
        """As a batch of one, the slices of the window whose output begins at ``start``, and the part to keep."""
        window = next(window for window in windows if window.output_slice.start == start)
        return functional.pad(image[None, :, window.input_slice], [0, 0, 0, 0, *padding]), window.crop_slice

    @staticmethod
    def _stitch_windows(
        slab: torch.Tensor, windows: list[tuple[Window, Window]], windows_per_batch: int, network: Callable[..., Any]
    ) -> torch.Tensor:
        stitched = torch.empty(0)
        for first in range(0, len(windows), windows_per_batch):
            group = windows[first : first + windows_per_batch]
            batch = torch.cat([slab[..., row.input_slice, column.input_slice] for row, column in group])
            probabilities = compute_probabilities(network(to_channels_last(batch.float())))
            if not first:
                size = [window.output_slice.stop for window in windows[-1]]
                stitched = slab.new_empty((len(slab), *probabilities.shape[1:-2], *size), dtype=torch.float16)
            for (row, column), part in zip(group, probabilities.split(len(slab)), strict=True):
                stitched[..., row.output_slice, column.output_slice] = part[..., row.crop_slice, column.crop_slice]
        return stitched
