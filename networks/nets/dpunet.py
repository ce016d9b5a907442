"""DPUNet and its variants with self-attention.

Gao, Zheng, Pan and Zeng, "Covariance Self-Attention Dual Path UNet for Rectal Tumor Segmentation", arXiv:2011.02880.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from networks.blocks.attention import SelfAttention, full_attention
from networks.blocks.dimensions import CONV, Level, get_level_geometry
from networks.blocks.residual import ResidualBlock, ResidualUp
from networks.nets.base import SegmentationNetwork

# Figure 1, in the order of computation. Xij lies on level i, and X40 is the paper's Bottom. A node concatenates its
# inputs and applies a block. An input from the level above comes through a down-sampling module, and one from the
# level below through an up-sampling module.
WIRING = {
    "X00": ("image",),
    "X10": ("X00",),
    "X20": ("X10",),
    "X30": ("X20",),
    "X40": ("X30",),
    "X01": ("X00",),
    "X11": ("X10", "X01"),
    "X21": ("X20", "X11", "X30"),
    "X31": ("X30", "X21", "X40"),
    "X22": ("X20", "X21", "X31"),
    "X12": ("X10", "X11", "X21"),
    "X13": ("X10", "X11", "X12", "X22"),
    "X02": ("X00", "X01", "X12"),
    "X03": ("X00", "X01", "X02", "X13"),
}
BOTTOM, OUTPUT, SUPERVISED = "X40", "X03", ("X13", "X22")


def _get_level(node: str) -> int:
    return 0 if node == "image" else int(node[1])


class DPUNet(SegmentationNetwork):
    """A U-Net with two contracting and two expansive paths.

    Args:
        width: channels of the first level. Each of the four levels below doubles them.
        deep_supervision: in training mode, return logits at full, half and quarter size.
        planar_levels: in 3D, how many of the finest levels work within slices. It suits thick slices.

    Example:
        >>> DPUNet(in_channels=1, out_channels=2)(torch.zeros(4, 1, 256, 256)).shape
        torch.Size([4, 2, 256, 256])
    """

    supports_3d = supports_planar_levels = supports_deep_supervision = True
    attention: Callable[..., nn.Module] | None = None
    """Builds the block that follows each up-sampling module and replaces the bottom block (figure 3)."""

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
        levels = {node: get_level_geometry(spatial_dims, planar_levels, _get_level(node)) for node in WIRING}
        channels = {"image": in_channels} | {node: width << _get_level(node) for node in WIRING}
        self.edges = nn.ModuleDict()
        self.nodes = nn.ModuleDict()
        for node, sources in WIRING.items():
            input_channels = 0
            for source in sources:
                if _get_level(source) == _get_level(node):
                    input_channels += channels[source]
                else:
                    edge = self._build_resampler(channels[source], channels[node], levels[source], levels[node])
                    self.edges[f"{source}_{node}"] = edge
                    input_channels += channels[node]
            if node == BOTTOM and self.attention:
                self.nodes[node] = self.attention(input_channels, spatial_dims=spatial_dims)
            else:
                self.nodes[node] = ResidualBlock(input_channels, channels[node], kernel_size=levels[node].kernel_size)
        self.head = CONV[spatial_dims](width, out_channels, 1)
        self.coarse_heads = nn.ModuleDict(
            {node: CONV[spatial_dims](channels[node], out_channels, 1) for node in SUPERVISED if deep_supervision}
        )

    def _build_resampler(self, in_channels: int, out_channels: int, source: Level, target: Level) -> nn.Module:
        if out_channels > in_channels:
            return ResidualBlock(in_channels, out_channels, kernel_size=target.kernel_size, stride=source.stride)
        up = ResidualUp(in_channels, out_channels, target.stride)
        return nn.Sequential(up, self.attention(out_channels, spatial_dims=self.spatial_dims)) if self.attention else up

    def get_heads(self) -> list[nn.Module]:
        return [self.head, *self.coarse_heads.values()]

    def logits(self, x: Tensor) -> Tensor | list[Tensor]:
        maps = {"image": x}
        for node, sources in WIRING.items():
            edges = {source: f"{source}_{node}" for source in sources}
            inputs = [self.edges[key](maps[name]) if key in self.edges else maps[name] for name, key in edges.items()]
            maps[node] = self.nodes[node](torch.cat(inputs, dim=1) if len(inputs) > 1 else inputs[0])
        logits = self.head(maps[OUTPUT])
        if self.training and self.coarse_heads:
            return [logits, *(head(maps[node]) for node, head in self.coarse_heads.items())]
        return logits


class CSADPUNet(DPUNet):
    """DPUNet with covariance criss-cross attention: the paper's network. Takes :class:`DPUNet`'s arguments."""

    attention = SelfAttention


class CCDPUNet(DPUNet):
    """Table II's variant with criss-cross attention by the plain dot product."""

    attention = staticmethod(partial(SelfAttention, covariance=False))


class SADPUNet(DPUNet):
    """Table II's variant in which each pixel attends to all pixels. Its cost is quadratic in the pixel count."""

    attention = staticmethod(partial(SelfAttention, attend=full_attention, covariance=False))
