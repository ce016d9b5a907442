"""Y-Net. Mohammed et al., "Y-Net: A deep Convolutional Neural Network for Polyp Detection", arXiv:1806.01907."""

from itertools import pairwise

from torch import Tensor, nn

from networks.blocks.convolutions import ConvNorm
from networks.blocks.levels import Decoder, PooledEncoder
from networks.nets.base import SegmentationNetwork

VGG19_DEPTHS = (2, 2, 4, 4, 4)
VGG19_WIDTHS = (1, 2, 4, 8, 8)


def _build_vgg19(in_channels: int, channels: list[int]) -> PooledEncoder:
    return PooledEncoder(
        nn.Sequential(ConvNorm(in_width, out_width), *(ConvNorm(out_width, out_width) for _ in range(depth - 1)))
        for (in_width, out_width), depth in zip(pairwise([in_channels, *channels]), VGG19_DEPTHS, strict=True)
    )


def _build_selu_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_width in (in_channels, out_channels, out_channels):
        layers += [ConvNorm(in_width, out_channels, relu=False), nn.SELU()]
    return nn.Sequential(*layers)


class YNet(SegmentationNetwork):
    """Two VGG19-shaped encoders, whose maps are summed on every level, and one decoder."""

    def __init__(self, spatial_dims: int = 2, in_channels: int = 1, out_channels: int = 2, width: int = 64) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, width)
        channels = [width * factor for factor in VGG19_WIDTHS]
        self.left = _build_vgg19(in_channels, channels)
        self.right = _build_vgg19(in_channels, channels)
        self.decoder = Decoder(channels, _build_selu_stage)
        self.head = nn.Conv2d(width, out_channels, 1)

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self.decoder([left + right for left, right in zip(self.left(x), self.right(x), strict=True)]))
