"""FocusNetAlpha. Kaul et al. 2019: a U-shaped network of residual blocks with attention in three channel groups."""

from itertools import pairwise

from torch import Tensor, nn

from networks.blocks.convolutions import ConvNorm, build_up_conv
from networks.blocks.levels import PooledEncoder
from networks.nets.base import SegmentationNetwork

GROUPS = 3
PUBLISHED_WIDTHS = (84, 144, 255, 396, 510)


class GroupAttentionBlock(nn.Module):
    """In each group a 1x1 gives features, and their softmax over channels weights a 3x3 of them before another 3x3."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.features = ConvNorm(channels, channels, 1, groups=GROUPS)
        self.first = ConvNorm(channels, channels, groups=GROUPS)
        self.second = ConvNorm(channels, channels, groups=GROUPS, start_at_zero=True)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        grouped = features.permute(0, 2, 3, 1).unflatten(3, (GROUPS, -1))
        weights = grouped.softmax(4).flatten(3).permute(0, 3, 1, 2)
        return self.second(self.first(features) * weights, x)


class FocusNetAlpha(SegmentationNetwork):
    """``width`` scales the published widths, and each is then rounded up to a multiple of three."""

    def __init__(self, spatial_dims: int = 2, in_channels: int = 1, out_channels: int = 2, width: int = 84) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, width)
        channels = [GROUPS * -(-count * width // (GROUPS * PUBLISHED_WIDTHS[0])) for count in PUBLISHED_WIDTHS]
        # The ungrouped convolutions between the blocks change the width, and mix the groups' channels.
        self.encoder = PooledEncoder(
            nn.Sequential(ConvNorm(input_width, output_width, 1 if level else 3), GroupAttentionBlock(output_width))
            for level, (input_width, output_width) in enumerate(pairwise([in_channels, *channels]))
        )
        self.ups = nn.ModuleList(build_up_conv(below, count) for count, below in pairwise(channels))
        self.decoder = nn.ModuleList(GroupAttentionBlock(count) for count in channels[:-1])
        self.head = nn.Conv2d(channels[0], out_channels, 1)

    def logits(self, x: Tensor) -> Tensor:
        maps = self.encoder(x)
        x = maps.pop()
        for level in reversed(range(len(maps))):
            x = self.decoder[level](self.ups[level](x) + maps[level])
        return self.head(x)
