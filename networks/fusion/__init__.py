"""Rewrites a trained network for inference."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from networks.blocks import ConvNorm, ResidualUp
from networks.blocks.dimensions import convert_to_channels_last, to_channels_last
from networks.blocks.levels import DecoderLevel
from networks.fusion.layers import FusedConv, MergedDecoderLevel, MergedUp, fold_batch_norm


class InferenceNetwork(nn.Module):
    """Takes float images on any device, and returns contiguous float32 logits on the network's device."""

    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.device = device
        self.dtype = dtype

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        # A MetaTensor would have its metadata copied by every layer.
        x = to_channels_last(x.as_subclass(Tensor).to(self.device, self.dtype))
        with torch.autocast(self.device.type, enabled=False):
            return self.network(x).float().contiguous()


@torch.no_grad()
def for_inference(network: nn.Module, device: torch.device | str, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A faster copy of ``network`` with the same output as in eval mode, for any valid image size.

    The copy stays on ``device`` and in ``dtype``: to train, move, save or export a network, use the original.
    """
    device = torch.device(device)
    # Weights are combined in float32 on the CPU, so they are rounded once, and never by a GPU's TF32.
    with torch.autocast("cpu", enabled=False):
        network = _rewrite_module(copy.deepcopy(network).to("cpu", torch.float32).eval().requires_grad_(False))
    convert_to_channels_last(network.to(device, dtype))
    for layer in network.modules():
        if isinstance(layer, FusedConv):
            layer.pack_weights()
    return InferenceNetwork(network, device, dtype).eval()


def _rewrite_module(module: nn.Module) -> nn.Module:
    if isinstance(module, ConvNorm):
        return FusedConv(module.conv, *fold_batch_norm(module.conv, module.norm), relu=module.relu)
    if isinstance(module, ResidualUp):
        return MergedUp(module)
    if isinstance(module, DecoderLevel) and isinstance(stage := module.convs, nn.Sequential):
        first = stage[0]
        return MergedDecoderLevel(module, first, _rewrite_module(stage[1:])) if isinstance(first, ConvNorm) else module
    if _is_sequential(module):
        _fuse_sequential(module)
    for name, child in list(module.named_children()):
        module.add_module(name, _rewrite_module(child))
    return module


def _is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _iter_layers(sequential: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """The layers of nested ``Sequential`` modules in execution order, as ``(parent, name, layer)``."""
    for name, layer in sequential._modules.items():  # named_children would skip a layer that is used twice
        assert layer is not None
        if _is_sequential(layer):
            yield from _iter_layers(layer)
        elif not isinstance(layer, nn.Dropout | nn.Identity):
            yield sequential, name, layer


def _fuse_sequential(sequential: nn.Module) -> None:
    """Fuses each sequence of convolution, batch norm and ReLU, which is how MONAI's networks are built."""
    layers = list(_iter_layers(sequential))
    for index, (parent, name, conv) in enumerate(layers[:-1]):
        norm = layers[index + 1][2]
        if not isinstance(conv, nn.Conv2d | nn.Conv3d) or not isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
            continue
        if (
            norm.running_mean is None
            or max(conv.dilation) > 1
            or conv.padding_mode != "zeros"
            or isinstance(conv.padding, str)
        ):
            continue
        relu = index + 2 < len(layers) and type(layers[index + 2][2]) is nn.ReLU
        parent.add_module(name, FusedConv(conv, *fold_batch_norm(conv, norm), relu=relu))
        for owner, fused_name, _ in layers[index + 1 : index + 2 + relu]:
            owner.add_module(fused_name, nn.Identity())
