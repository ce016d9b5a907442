"""The registry of networks by name."""

from typing import Any

from networks.nets.base import SegmentationNetwork
from networks.nets.channel_unet import ChannelUNet
from networks.nets.claw_unet import ClawUNet, PlainClawUNet
from networks.nets.dpunet import CCDPUNet, CSADPUNet, DPUNet, SADPUNet
from networks.nets.focusnet_alpha import FocusNetAlpha
from networks.nets.light_unet import LightUNet
from networks.nets.monai_unets import AttentionUNet, UNet, UNetPlusPlus
from networks.nets.r2unet import R2UNet
from networks.nets.ynet import YNet

# Each name's class, and the arguments that select its variant.
NETWORKS: dict[str, tuple[type[SegmentationNetwork], dict[str, Any]]] = {
    "csa_dpunet": (CSADPUNet, {}),
    "dpunet": (DPUNet, {}),
    "cc_dpunet": (CCDPUNet, {}),
    "sa_dpunet": (SADPUNet, {}),
    "claw_unet": (ClawUNet, {}),
    "claw_unet_plain": (PlainClawUNet, {"shortcut": "none", "gates": False}),
    "resunet": (ClawUNet, {"claw": False, "gates": False}),
    "resunet_attention": (ClawUNet, {"claw": False}),
    "light_unet": (LightUNet, {}),
    "unet": (UNet, {}),
    "unetpp": (UNetPlusPlus, {}),
    "unetpp_attention": (UNetPlusPlus, {"gates": True}),
    "attention_unet": (AttentionUNet, {}),
    "r2unet": (R2UNet, {}),
    "channel_unet": (ChannelUNet, {}),
    "ynet": (YNet, {}),
    "focusnet_alpha": (FocusNetAlpha, {}),
}


def list_networks() -> list[str]:
    """The names that :func:`get_network` takes."""
    return list(NETWORKS)


def get_network(
    name: str, *, in_channels: int, out_channels: int, spatial_dims: int = 2, width: int | None = None, **options: Any
) -> SegmentationNetwork:
    """Builds a network with random weights.

    Args:
        width: channels of the first level. ``None`` gives the published width.
        options: further arguments of the network's class.
    """
    cls, variant = _get_entry(name)
    options |= {} if width is None else {"width": width}
    return cls(spatial_dims=spatial_dims, in_channels=in_channels, out_channels=out_channels, **variant, **options)


def size_multiple(name: str) -> int:
    """The number that must divide the height and width of the network's input."""
    return _get_entry(name)[0].size_multiple


def get_network_class(name: str) -> type[SegmentationNetwork]:
    """The class, whose attributes declare the network's capabilities."""
    return _get_entry(name)[0]


def supports_deep_supervision(name: str) -> bool:
    return _get_entry(name)[0].supports_deep_supervision


def supports_imagenet_weights(name: str) -> bool:
    return _get_entry(name)[0].supports_imagenet_weights


def _get_entry(name: str) -> tuple[type[SegmentationNetwork], dict[str, Any]]:
    if name not in NETWORKS:
        raise ValueError(f"There is no network named {name!r}. Choose from {', '.join(NETWORKS)}")
    return NETWORKS[name]
