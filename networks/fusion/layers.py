"""The layers that replace the networks' blocks at inference."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.blocks import AttentionGate, ConvNorm, ResidualUp
from networks.blocks.dimensions import CONV_FUNCTION, CONV_TRANSPOSE_FUNCTION, Conv, ConvTranspose
from networks.blocks.levels import DecoderLevel
from networks.fusion import onednn


def fold_batch_norm(conv: Conv | ConvTranspose, norm: nn.BatchNorm2d | nn.BatchNorm3d) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that computes ``norm(conv(x))``."""
    assert norm.running_mean is not None and norm.running_var is not None
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias, conv.transposed
    )
    return weight.detach(), bias.detach()


class FusedConv(nn.Module):
    """``relu(conv(x) + shortcut)``, in one kernel where oneDNN has one. It has the geometry of ``like``."""

    def __init__(self, like: Conv, weight: Tensor, bias: Tensor | None, *, relu: bool) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.detach())
        self.bias = None if bias is None else nn.Buffer(bias.detach())
        self.stride, self.padding, self.groups = list(like.stride), [int(p) for p in like.padding], like.groups
        self.relu = relu
        self.packed: onednn.PackedConv | None = None

    def pack_weights(self) -> None:
        """Switch to oneDNN's kernel if supported. Call this once the weights have their final device and dtype."""
        if onednn.is_supported(self.weight.device, self.weight.dtype):
            self.packed = onednn.PackedConv(self.weight, self.bias, self.padding, self.stride, self.groups)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if self.packed:
            return self.packed(x, shortcut, self.relu)
        x = CONV_FUNCTION[len(self.stride)](x, self.weight, self.bias, self.stride, self.padding, groups=self.groups)
        if shortcut is not None:
            x += shortcut
        return x.relu_() if self.relu else x


class MergedUp(nn.Module):
    """A :class:`ResidualUp` as one deconvolution: the shortcut's 2x2 taps coincide with four of the branch's 3x3."""

    def __init__(self, block: ResidualUp) -> None:
        super().__init__()
        weight, bias = fold_batch_norm(block.conv, block.norm)
        self.stride, self.padding = block.conv.stride, block.conv.output_padding
        offsets = [offset for before in reversed(self.padding) for offset in (before, 0)]
        self.weight = nn.Buffer(weight + functional.pad(block.shortcut.weight, offsets))
        self.bias = nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        deconvolve = CONV_TRANSPOSE_FUNCTION[len(self.stride)]
        return deconvolve(x, self.weight, self.bias, self.stride, self.padding, self.padding).relu_()


class MergedDecoderLevel(nn.Module):
    """A :class:`DecoderLevel` that neither materialises the up-sampled map g nor concatenates it with the skip.

    Only linear layers read g, so each is composed with the up-sampling deconvolution. A 3x3 convolution of g becomes
    a 4x4 deconvolution of the map below, which takes fewer multiplications.
    """

    def __init__(self, level: DecoderLevel, first: ConvNorm, rest: nn.Module) -> None:
        super().__init__()
        weight, bias = fold_batch_norm(first.conv, first.norm)
        skip_weight, g_weight = weight.tensor_split([weight.shape[1] - level.up.out_channels], dim=1)
        self.first = FusedConv(first.conv, skip_weight, bias, relu=first.relu)
        self.from_below = nn.Buffer(_compose_with_deconvolution(g_weight, level.up))
        self.rest = rest
        self.hidden: FusedConv | None = None
        if isinstance(gate := level.join, AttentionGate):
            self.hidden = FusedConv(gate.skip, gate.skip.weight, gate.decoder.bias, relu=True)
            self.hidden_from_below = nn.Buffer(_compose_with_deconvolution(gate.decoder.weight, level.up))
            self.psi = gate.psi

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        if self.hidden is not None:
            hidden = self.hidden(skip, functional.conv_transpose2d(below, self.hidden_from_below, stride=2))
            skip = skip * self.psi(hidden).sigmoid_()
        return self.rest(self.first(skip, functional.conv_transpose2d(below, self.from_below, stride=2, padding=1)))


def _compose_with_deconvolution(weight: Tensor, up: ConvTranspose) -> Tensor:
    """The weight of one deconvolution that computes a convolution of ``up``'s output."""
    taps = torch.einsum("bcij,ockl->boijkl", up.weight, weight.flip(2, 3))
    return sum(  # type: ignore[return-value]
        functional.pad(taps[:, :, i, j], [j, 1 - j, i, 1 - i]) for i in range(2) for j in range(2)
    )
