"""A network's FLOP count."""

import copy
import math

import torch
from torch import Tensor, nn

from networks.blocks import SelfAttention, full_attention

PROBE_SIZES = {2: 32, 3: 16}  # A convolution's cost per pixel is independent of the size, so a small probe suffices.


def flops_per_pixel(network: nn.Module, in_channels: int, size: int = 128) -> float:
    """Floating-point operations per pixel in a forward pass on a square image or a cubic volume of side ``size``.

    Counts the multiplications and additions of convolutions and of attention. Only attention depends on ``size``.

    ``torch.utils.flop_counter`` cannot replace these hooks, because the planner derives widths from the values. It
    counts the kernels that run, padding included, so it differs for the networks with attention or a ``SubPixelHead``.
    It also cannot extrapolate attention from a small probe, and is slower (about 1.7 times, plus 1.5 s on first use).
    """
    spatial_dims = max(parameter.ndim for parameter in network.parameters()) - 2
    total, probe_size = 0.0, max(PROBE_SIZES[spatial_dims], getattr(network, "size_multiple", 1))

    def count_layer(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal total
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            total += layer.weight.numel() * (inputs[0] if layer.transposed else output)[0, 0].numel()
        elif isinstance(layer, SelfAttention):
            sides = [side * size / probe_size for side in output.shape[2:]]
            key_count = math.prod(sides) if layer.attend is full_attention else sum(sides) - len(sides) + 1
            channels = layer.query.out_channels + layer.value.out_channels
            total += (layer.compute_projection()[0].numel() + key_count * channels) * output[0, 0].numel()

    network = copy.deepcopy(network).eval().to("cpu", torch.float32)
    for layer in network.modules():
        layer.register_forward_hook(count_layer)
    with torch.no_grad():
        network(torch.zeros(1, in_channels, *[probe_size] * spatial_dims))
    return 2 * total / probe_size**spatial_dims
