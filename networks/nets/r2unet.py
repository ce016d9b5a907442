"""R2U-Net. Alom et al., "Recurrent Residual Convolutional Neural Network based on U-Net", arXiv:1802.06955."""

from itertools import pairwise, starmap

from torch import Tensor, nn

from networks.blocks.levels import Decoder, PooledEncoder, get_level_widths
from networks.blocks.norm import BatchNorm
from networks.nets.base import SegmentationNetwork

RECURRENCES = 2


class RecurrentUnit(nn.Module):
    """One 3x3 convolution, applied to the input and then repeatedly to the input plus its own output."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        # Each step has statistics of its own. One shared norm would average them, and fit none in eval mode.
        self.norms = nn.ModuleList(BatchNorm(channels) for _ in range(RECURRENCES + 1))

    def forward(self, x: Tensor) -> Tensor:
        state = x
        for step, norm in enumerate(self.norms):
            state = norm(self.conv(x + state if step else x)).relu_()
        return state


class RecurrentStage(nn.Module):
    """A 1x1 convolution, then two recurrent units beside a shortcut."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(in_channels, out_channels, 1)
        self.units = nn.Sequential(RecurrentUnit(out_channels), RecurrentUnit(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        return x + self.units(x)


class R2UNet(SegmentationNetwork):
    """A U-Net of recurrent residual stages."""

    def __init__(self, spatial_dims: int = 2, in_channels: int = 1, out_channels: int = 2, width: int = 64) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, width)
        self.encoder = PooledEncoder(starmap(RecurrentStage, pairwise([in_channels, *get_level_widths(width)])))
        self.decoder = Decoder(get_level_widths(width), RecurrentStage)
        self.head = nn.Conv2d(width, out_channels, 1)

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self.decoder(self.encoder(x)))
