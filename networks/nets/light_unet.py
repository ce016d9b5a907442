"""A residual U-Net with few operations per voxel, which finds regions in a whole scan for a finer network."""

from torch import Tensor, nn

from networks.blocks.convolutions import ConvNorm, build_up_conv
from networks.blocks.dimensions import CONV, get_level_geometry
from networks.blocks.residual import ResidualBlock
from networks.nets.base import SegmentationNetwork

_LEVEL_COUNT, _SUPERVISED_LEVEL_COUNT = 4, 3


class LightUNet(SegmentationNetwork):
    """Four levels with additive skip connections. The finest, where a convolution costs most, has only two.

    Takes :class:`networks.DPUNet`'s arguments.
    """

    size_multiple = 1 << (_LEVEL_COUNT - 1)
    supports_3d = supports_planar_levels = supports_deep_supervision = True

    def __init__(
        self,
        spatial_dims: int = 2,
        in_channels: int = 1,
        out_channels: int = 2,
        width: int = 16,
        deep_supervision: bool = False,
        planar_levels: int = 0,
    ) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, width, planar_levels)
        levels = [get_level_geometry(spatial_dims, planar_levels, level) for level in range(_LEVEL_COUNT)]
        self.encoder = nn.ModuleList([ConvNorm(in_channels, width, levels[0].kernel_size)])
        self.ups, self.decoder = nn.ModuleList(), nn.ModuleList()
        for index, (kernel_size, stride) in enumerate(levels[:-1]):
            channels = width << index
            self.encoder.append(
                ResidualBlock(channels, 2 * channels, kernel_size=levels[index + 1].kernel_size, stride=stride)
            )
            self.ups.append(build_up_conv(2 * channels, channels, stride))
            self.decoder.append(ConvNorm(channels, channels, kernel_size))
        head_count = _SUPERVISED_LEVEL_COUNT if deep_supervision else 1
        self.heads = nn.ModuleList(CONV[spatial_dims](width << index, out_channels, 1) for index in range(head_count))

    def get_heads(self) -> list[nn.Module]:
        return list(self.heads)

    def logits(self, x: Tensor) -> Tensor | list[Tensor]:
        maps = [x := block(x) for block in self.encoder]
        for index in reversed(range(len(self.decoder))):
            merged = self.ups[index](maps[index + 1]).add_(maps[index])
            maps[index] = self.decoder[index](merged, merged)
        if self.training and len(self.heads) > 1:
            return [head(level) for head, level in zip(self.heads, maps, strict=False)]
        return self.heads[0](maps[0])
