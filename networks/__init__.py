"""Segmentation networks, laid out like ``monai.networks``."""

from networks.nets.claw_unet import ClawUNet
from networks.nets.dpunet import CSADPUNet, DPUNet
from networks.registry import get_network, list_networks, size_multiple

__all__ = ["CSADPUNet", "ClawUNet", "DPUNet", "get_network", "list_networks", "size_multiple"]
