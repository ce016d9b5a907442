"""The base class of all networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class SegmentationNetwork(nn.Module):
    """Maps ``(B, in_channels, H, W)`` images to ``(B, out_channels, H, W)`` logits, and validates the input shape.

    To add a network, subclass this, implement :meth:`logits`, override the capability attributes that differ, and add
    an entry to ``networks.registry.NETWORKS``. The shared tests in ``tests/networks`` then cover it.
    """

    size_multiple = 16
    """H and W must be multiples of this."""
    supports_3d = False
    """Whether ``spatial_dims`` may be 3, for batches of ``(B, channels, slices, H, W)``."""
    supports_planar_levels = False
    """Whether the constructor takes ``planar_levels``: how many of the finest levels work within slices."""
    supports_deep_supervision = False
    """Whether the constructor takes ``deep_supervision``."""
    supports_imagenet_weights = False
    """Whether :func:`networks.pretrained.load_imagenet` can initialise the encoder."""

    def __init__(
        self, spatial_dims: int, in_channels: int, out_channels: int, width: int, planar_levels: int = 0
    ) -> None:
        super().__init__()
        if spatial_dims not in (supported := (2, 3) if self.supports_3d else (2,)):
            choices = " or ".join(map(str, supported))
            raise ValueError(f"For {type(self).__name__}, spatial_dims must be {choices}, got {spatial_dims}")
        for name, count in {"in_channels": in_channels, "out_channels": out_channels, "width": width}.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be an integer of at least 1, got {count!r}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.spatial_dims = spatial_dims
        self.size_multiples = self.get_size_multiples(spatial_dims, planar_levels)

    @classmethod
    def get_size_multiples(cls, spatial_dims: int, planar_levels: int = 0) -> list[int]:
        """For each spatial axis, the number that must divide the input's size."""
        return [max(1, cls.size_multiple >> planar_levels), cls.size_multiple, cls.size_multiple][-spatial_dims:]

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if not (torch.jit.is_tracing() or torch.compiler.is_exporting()):
            self._validate_shape(x.shape)
        return self.logits(x)

    def logits(self, x: Tensor) -> Tensor | list[Tensor]:
        """The forward pass. Only deep supervision, in training mode, returns a list."""
        raise NotImplementedError

    def get_heads(self) -> list[nn.Module]:
        """The convolutions that give the logits, from the full size down, if training may set their biases."""
        return []

    def _validate_shape(self, shape: Sequence[int]) -> None:
        name, size = type(self).__name__, shape[2:]
        if len(size) != self.spatial_dims or shape[1] != self.in_channels:
            axes = ", ".join(["slices", "H", "W"][-self.spatial_dims :])
            raise ValueError(f"{name} expects a batch of shape (B, {self.in_channels}, {axes}), got {tuple(shape)}")
        padded = [length + -length % step for length, step in zip(size, self.size_multiples, strict=True)]
        if padded != list(size):
            steps, actual, expected = ("x".join(map(str, sides)) for sides in (self.size_multiples, size, padded))
            raise ValueError(f"{name} needs sides that are multiples of {steps}, got {actual}: pad to {expected}")
