"""Baselines that wrap MONAI's networks. MONAI takes seconds to import, so the constructors import it."""

from typing import Any

from torch import Tensor, nn

from networks.blocks.gates import AttentionGate
from networks.blocks.levels import get_level_widths
from networks.nets.base import SegmentationNetwork


def _get_basic_unet_options(width: int) -> dict[str, Any]:
    """The published widths, and the batch norm and ReLU that the other networks have, instead of MONAI's defaults."""
    features = [*get_level_widths(width), width]
    return {"features": features, "norm": "batch", "act": ("relu", {"inplace": True}), "bias": False}


class UNet(SegmentationNetwork):
    """Ronneberger et al., arXiv:1505.04597, as MONAI's ``BasicUNet``."""

    supports_3d = True

    def __init__(self, spatial_dims: int = 2, in_channels: int = 1, out_channels: int = 2, width: int = 64) -> None:
        from monai.networks.nets import BasicUNet

        super().__init__(spatial_dims, in_channels, out_channels, width)
        self.net = BasicUNet(spatial_dims, in_channels, out_channels, **_get_basic_unet_options(width))

    def logits(self, x: Tensor) -> Tensor:
        return self.net(x)


class GatedUpCat(nn.Module):
    """MONAI's ``UpCat``, with an attention gate on its skip maps."""

    def __init__(self, up_cat: Any, spatial_dims: int) -> None:
        super().__init__()
        self.upsample, self.convs = up_cat.upsample, up_cat.convs
        channels = up_cat.upsample.deconv.out_channels
        self.gate = AttentionGate(up_cat.convs.conv_0.conv.in_channels - channels, channels, spatial_dims)

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        return self.convs(self.gate(skip, self.upsample(below)))


class UNetPlusPlus(SegmentationNetwork):
    """Zhou et al., arXiv:1807.10165, as MONAI's ``BasicUNetPlusPlus``. ``gates`` puts attention gates on its skips."""

    supports_3d = True

    def __init__(
        self, spatial_dims: int = 2, in_channels: int = 1, out_channels: int = 2, width: int = 32, gates: bool = False
    ) -> None:
        from monai.networks.nets import BasicUNetPlusPlus

        super().__init__(spatial_dims, in_channels, out_channels, width)
        self.net = BasicUNetPlusPlus(spatial_dims, in_channels, out_channels, **_get_basic_unet_options(width))
        for name, layer in list(self.net.named_children()):
            if gates and name.startswith("upcat"):
                self.net.add_module(name, GatedUpCat(layer, spatial_dims))
            elif name.startswith("final_conv") and name != "final_conv_0_4":
                # Heads that are never returned get no gradient, which DistributedDataParallel rejects.
                self.net.add_module(name, nn.Identity())

    def logits(self, x: Tensor) -> Tensor:
        return self.net(x)[0]


class AttentionUNet(SegmentationNetwork):
    """Oktay et al., arXiv:1804.03999, as MONAI's ``AttentionUnet``."""

    supports_3d = True

    def __init__(self, spatial_dims: int = 2, in_channels: int = 1, out_channels: int = 2, width: int = 64) -> None:
        from monai.networks.nets import AttentionUnet

        super().__init__(spatial_dims, in_channels, out_channels, width)
        self.net = AttentionUnet(
            spatial_dims, in_channels, out_channels, channels=get_level_widths(width), strides=[2] * 4
        )

    def logits(self, x: Tensor) -> Tensor:
        return self.net(x)
