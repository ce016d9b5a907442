"""Claw UNet, and the networks of its paper's Table 1 that ablate parts of it.

Yao et al., "Claw U-Net: A Unet-based Network with Deep Feature Concatenation for Scleral Blood Vessel Segmentation",
arXiv:2010.10163.
"""

from itertools import pairwise
from typing import get_args

import torch
from torch import Tensor, nn

from networks.blocks.convolutions import ConvNorm, SubPixelHead
from networks.blocks.levels import DecoderLevel
from networks.blocks.residual import Shortcut
from networks.nets.base import SegmentationNetwork
from networks.nets.resnet import ResNet34Encoder


class ClawUNet(SegmentationNetwork):
    """A ResNet-34 U-Net whose bottleneck is also up-sampled, in a separate branch, to a gate on every level.

    Args:
        width: channels of the stem. The bottleneck has eight times as many.
        deep_supervision: in training mode, return logits at full, half and quarter size.
        shortcut: ``"zeros"`` as in the paper, ``"projection"`` as ImageNet weights need, or ``"none"``.
        claw: whether the bottleneck has its own up-sampling branch.
        gates: whether attention gates weight the skips.

    Example:
        >>> ClawUNet(in_channels=3, out_channels=1)(torch.zeros(2, 3, 512, 512)).shape
        torch.Size([2, 1, 512, 512])
    """

    size_multiple = 32
    supports_deep_supervision = True
    supports_imagenet_weights = True

    def __init__(
        self,
        spatial_dims: int = 2,
        in_channels: int = 3,
        out_channels: int = 2,
        width: int = 64,
        deep_supervision: bool = False,
        shortcut: Shortcut = "zeros",
        claw: bool = True,
        gates: bool = True,
    ) -> None:
        super().__init__(spatial_dims, in_channels, out_channels, width)
        if shortcut not in get_args(Shortcut):
            raise ValueError(f"shortcut must be one of {', '.join(get_args(Shortcut))}, got {shortcut!r}")
        self.encoder = ResNet34Encoder(in_channels, width, shortcut)
        self.claw = nn.ModuleList()
        self.decoder = nn.ModuleList()
        claw_in = self.encoder.channels[-1]
        for below, channels in pairwise(reversed(self.encoder.channels)):
            skip = channels
            if claw:
                # The claw has only the bottleneck's resolution, so it is narrow and convolves before up-sampling.
                claw_out = max(channels // 2, 4)
                self.claw.append(nn.Sequential(ConvNorm(claw_in, claw_out, 1), nn.Upsample(scale_factor=2)))
                claw_in, skip = claw_out, channels + claw_out
            self.decoder.append(DecoderLevel(below, skip, channels, gated=gates))
        self.head = SubPixelHead(width, out_channels)
        self.coarse_heads = nn.ModuleList(nn.Conv2d(width, out_channels, 1) for _ in range(2 * deep_supervision))

    def logits(self, x: Tensor) -> Tensor | list[Tensor]:
        skips = self.encoder(x)
        g = y = skips.pop()
        decoded = []
        for index, level in enumerate(self.decoder):
            skip = skips.pop()
            if self.claw:
                y = self.claw[index](y)
                skip = torch.cat([skip, y], dim=1)
            g = level(g, skip)
            decoded.append(g)
        logits = self.head(g)
        if self.training and self.coarse_heads:
            return [logits, *(head(decoded.pop()) for head in self.coarse_heads)]
        return logits


class PlainClawUNet(ClawUNet):
    """The variant registered with ``shortcut="none"``, whose encoder ImageNet weights do not match."""

    supports_imagenet_weights = False
