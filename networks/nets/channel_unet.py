"""The network that commonly goes by the name Channel-UNet.

It is not the spatial channel-wise convolution of Chen et al. (Frontiers in Genetics 10:1110, 2019).
"""

from itertools import pairwise, starmap

from torch import Tensor, nn

from networks.blocks.convolutions import build_double_conv, build_up_conv
from networks.blocks.levels import Decoder, PooledEncoder, get_level_widths
from networks.nets.base import SegmentationNetwork


class ChainLink(nn.Module):
    """Up-samples the chain, and adds the encoder's map with each channel weighted from the channels' means."""

    def __init__(self, channels: int, below_channels: int) -> None:
        super().__init__()
        self.up = build_up_conv(below_channels, channels)
        self.weigh = nn.Conv2d(channels, channels, 1)
        nn.init.zeros_(self.up.weight)  # Otherwise the coarse features dominate the skips at the start of training.

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        return self.up(below) + skip * self.weigh(skip.mean((2, 3), keepdim=True)).sigmoid()


class ChannelUNet(SegmentationNetwork):
    """A U-Net whose decoder takes its skips from a second up-sampling chain that starts at the bottleneck."""

    def __init__(self, spatial_dims: int = 2, in_channels: int = 1, out_channels: int = 2, width: int = 64) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, width)
        channels = get_level_widths(width)
        self.encoder = PooledEncoder(starmap(build_double_conv, pairwise([in_channels, *channels])))
        self.chain = nn.ModuleList(starmap(ChainLink, pairwise(channels)))
        self.decoder = Decoder(channels)
        self.head = nn.Conv2d(width, out_channels, 1)

    def logits(self, x: Tensor) -> Tensor:
        maps = self.encoder(x)
        for level in reversed(range(len(self.chain))):
            maps[level] = self.chain[level](maps[level + 1], maps[level])
        return self.head(self.decoder(maps))
