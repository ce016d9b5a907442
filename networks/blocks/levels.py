"""The encoder and the decoder of a U-shaped network."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.nn import functional

from networks.blocks.convolutions import build_double_conv, build_up_conv
from networks.blocks.gates import AttentionGate, Concatenate


class PooledEncoder(nn.Module):
    """Applies its stages with 2x2 max-pooling between them, and returns each stage's map, finest first."""

    def __init__(self, stages: Iterable[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def forward(self, x: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        for stage in self.stages:
            maps.append(stage(functional.max_pool2d(maps[-1], 2) if maps else x))
        return maps


class DecoderLevel(nn.Module):
    """Up-samples the map below to ``channels``, concatenates it with the skip maps and applies ``stage``."""

    def __init__(
        self,
        below_channels: int,
        skip_channels: int,
        channels: int,
        *,
        gated: bool = False,
        stage: Callable[[int, int], nn.Module] = build_double_conv,
    ) -> None:
        super().__init__()
        self.up = build_up_conv(below_channels, channels)
        self.join = AttentionGate(skip_channels, channels) if gated else Concatenate()
        self.convs = stage(skip_channels + channels, channels)

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        return self.convs(self.join(skip, self.up(below)))


class Decoder(nn.Module):
    """Decodes an encoder's maps, which have ``channels`` and are ordered finest first."""

    def __init__(self, channels: list[int], stage: Callable[[int, int], nn.Module] = build_double_conv) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            DecoderLevel(channels[i + 1], channels[i], channels[i], stage=stage) for i in range(len(channels) - 1)
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = maps[-1]
        for index in reversed(range(len(self.levels))):
            x = self.levels[index](x, maps[index])
        return x


def get_level_widths(width: int) -> list[int]:
    """The channels of U-Net's five levels."""
    return [width << level for level in range(5)]
