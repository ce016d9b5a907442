"""Out-of-distribution detection from the activations of a network's first layers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.quasirandom import SobolEngine

from networks.blocks.dimensions import to_channels_last
from pipeline.geometry.grid import zoom_volume
from pipeline.geometry.windows import get_neighbor_indices
from pipeline.model.plan import Plan

# A model stores statistics of these features, so a change to any of these needs a new model format.
_PATCH_COUNTS, _PATCH_SIZES, _LAYER_COUNT = {2: 32, 3: 16}, {2: (64, 64), 3: (16, 32, 32)}, 8
_MIN_STD = 0.03
_LOG_OFFSET = 0.02
_DISTANCE_MARGIN = 1.25
MIN_CASE_COUNT = 3


class _StopForwardError(Exception):
    """Ends the forward pass after the last layer that is needed."""


class FeatureExtractor:
    """Summarises a preprocessed image by the mean, spread and gradient of each channel of the first batch norms.

    It runs a fixed number of patches in float32 on the CPU, so neither its result nor its cost depends on the device
    or the scan's size. Of a cascade it runs the first stage, which sees the whole scan.

    Args:
        network: In eval mode, on the CPU, and used for nothing else: it gets hooks that end its forward pass.
    """

    def __init__(self, network: nn.Module, plan: Plan) -> None:
        self._network, self._stage, self._proposal = network, plan.stages[0], plan.proposal_settings
        self._patch_size = list(map(min, _PATCH_SIZES[self._stage.spatial_dims], self._stage.patch_size, strict=True))
        self._features: list[torch.Tensor] = []
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
                layer.register_forward_pre_hook(self._record_layer)

    @torch.no_grad()
    def __call__(self, image: torch.Tensor) -> np.ndarray:
        """The feature vector of ``(channels, slices, rows, columns)``."""
        self._features = []
        with suppress(_StopForwardError):
            image = zoom_volume(image, self._proposal["zoom"]) if self._proposal else image.as_subclass(torch.Tensor)
            self._network(self._sample_patches(image))
        return torch.cat(self._features).numpy()

    def _sample_patches(self, image: torch.Tensor) -> torch.Tensor:
        size, count = [1, *self._patch_size][-3:], _PATCH_COUNTS[self._stage.spatial_dims]
        position_counts = torch.tensor(image.shape[1:]) - torch.tensor(size) + 1
        corners = (SobolEngine(3).draw(count) + 0.5 / count) * position_counts.clamp(min=1)
        patches = []
        for index, row, column in corners.long():
            indices = get_neighbor_indices(index + torch.arange(size[0]), self._stage.context, image.shape[1])
            patch = image[..., row : row + size[1], column : column + size[2]][:, indices.flatten()].float()
            patches.append(
                functional.pad(patch, [0, size[2] - patch.shape[3], 0, size[1] - patch.shape[2]], "replicate")
            )
        batch = torch.stack(patches)
        return to_channels_last(batch if self._stage.spatial_dims == 3 else batch.flatten(1, 2))

    def _record_layer(self, norm: Any, inputs: tuple[torch.Tensor]) -> None:
        normalised = functional.batch_norm(inputs[0], norm.running_mean, norm.running_var, eps=norm.eps)
        axes = tuple(range(2, normalised.ndim))
        patch_means = normalised.mean(axes, keepdim=True)
        spread = (normalised - patch_means).square_().mean(axes).sqrt_().mean(0)
        gradient = torch.stack([normalised.diff(dim=axis).abs_().mean((0, *axes)) for axis in axes[-2:]]).mean(0)
        scales = torch.cat([spread, gradient]).add_(_LOG_OFFSET).log_()
        self._features.append(torch.cat([patch_means.mean((0, *axes)), scales]))
        if len(self._features) == _LAYER_COUNT:
            raise _StopForwardError


def fit_feature_distribution(features: Sequence[np.ndarray]) -> dict[str, Any] | None:
    """Each feature's mean and standard deviation over the cases, and a limit from their leave-one-out distances."""
    if len(features) < MIN_CASE_COUNT:
        return None
    matrix = np.array(features, np.float64)
    distances = [
        compute_feature_distance(vector, _compute_moments(np.delete(matrix, index, axis=0)))
        for index, vector in enumerate(matrix)
    ]
    return _compute_moments(matrix) | {"max_distance": round(_DISTANCE_MARGIN * float(np.quantile(distances, 0.95)), 3)}


def compute_feature_distance(features: np.ndarray, distribution: Mapping[str, Any]) -> float:
    """The root mean square of the features' z-scores."""
    z_scores = (features - distribution["mean"]) / np.hypot(distribution["std"], _MIN_STD)
    return float(np.sqrt(np.mean(z_scores**2)))


def _compute_moments(matrix: np.ndarray) -> dict[str, Any]:
    return {"mean": matrix.mean(0).round(3).tolist(), "std": matrix.std(0, ddof=1).round(3).tolist()}
