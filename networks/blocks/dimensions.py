"""What differs between 2D and 3D layers. A kernel size or a stride has a value for each spatial axis."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

type Conv = nn.Conv2d | nn.Conv3d
type ConvTranspose = nn.ConvTranspose2d | nn.ConvTranspose3d

CONV: dict[int, Callable[..., Conv]] = {2: nn.Conv2d, 3: nn.Conv3d}
CONV_TRANSPOSE: dict[int, Callable[..., ConvTranspose]] = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
CONV_FUNCTION: dict[int, Callable[..., Tensor]] = {2: functional.conv2d, 3: functional.conv3d}
CONV_TRANSPOSE_FUNCTION: dict[int, Callable[..., Tensor]] = {
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Level(NamedTuple):
    """A resolution level's kernel size, and the stride from it to the next coarser level."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]


def get_level_geometry(spatial_dims: int, planar_levels: int, level: int) -> Level:
    """The first ``planar_levels`` of a 3D network work within slices, until the voxels are about cubic."""
    if spatial_dims == 3 and level < planar_levels:
        return Level((1, 3, 3), (1, 2, 2))
    return Level((3,) * spatial_dims, (2,) * spatial_dims)


def to_channels_last(x: Tensor) -> Tensor:
    """A batch of 2D or 3D maps, or a kernel, in the layout that convolutions are fastest in."""
    return x.to(memory_format=_CHANNELS_LAST[x.ndim])


def convert_to_channels_last(network: nn.Module) -> nn.Module:
    """Convert all kernels in place. ``Module.to`` fails on a network that has both 2D and 3D kernels."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.ndim in _CHANNELS_LAST:
            tensor.data = to_channels_last(tensor.data)
    return network
