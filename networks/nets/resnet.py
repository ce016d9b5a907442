"""The ResNet-34 encoder. He et al., "Deep Residual Learning for Image Recognition", arXiv:1512.03385."""

from torch import Tensor, nn

from networks.blocks.convolutions import ConvNorm
from networks.blocks.residual import ResidualBlock, Shortcut

BLOCKS_PER_STAGE = (3, 4, 6, 3)


class ResNet34Encoder(nn.Module):
    """Returns five maps, from the stem's at 1/2 of the image's size to the last stage's at 1/32."""

    def __init__(self, in_channels: int, width: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.channels = [width, width, 2 * width, 4 * width, 8 * width]
        self.stem = ConvNorm(in_channels, width, 7, stride=2)
        self.pool = nn.MaxPool2d(3, 2, padding=1)
        self.stages = nn.ModuleList()
        for index, count in enumerate(BLOCKS_PER_STAGE):
            in_width, out_width = self.channels[index : index + 2]
            first = ResidualBlock(in_width, out_width, stride=2 if index else 1, shortcut=shortcut)
            rest = (ResidualBlock(out_width, out_width, shortcut=shortcut) for _ in range(count - 1))
            self.stages.append(nn.Sequential(first, *rest))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.stem(x)]
        x = self.pool(maps[0])
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps
