"""Residual modules: DPUNet's three (Gao et al., figure 2), the first of which is also ResNet's basic block."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from networks.blocks.convolutions import ConvNorm, build_up_conv, init_he_normal
from networks.blocks.dimensions import CONV, CONV_TRANSPOSE
from networks.blocks.norm import BatchNorm

Shortcut = Literal["linear", "projection", "zeros", "none"]


class ZeroChannels(nn.Module):
    """Appends ``count`` channels of zeros."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x, [0, 0] * (x.ndim - 2) + [0, self.count])


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions beside a shortcut. With a ``stride`` it is DPUNet's down-sampling module.

    Args:
        kernel_size: a value for each spatial axis.
        shortcut: how the input is widened where the width changes: by a 1x1 convolution (``"linear"``), by one with
            batch norm (``"projection"``) or by padding (``"zeros"``). ``"none"`` gives a plain block at any width.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: tuple[int, ...] = (3, 3),
        stride: int | tuple[int, ...] = 1,
        shortcut: Shortcut = "linear",
    ) -> None:
        super().__init__()
        self.stride = (stride,) * len(kernel_size) if isinstance(stride, int) else stride
        self.first = ConvNorm(in_channels, out_channels, kernel_size, stride=stride)
        self.second = ConvNorm(out_channels, out_channels, kernel_size, start_at_zero=shortcut != "none")
        self.shortcut = _build_shortcut(shortcut, in_channels, out_channels, len(kernel_size))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.first(x)
        if self.shortcut is None:
            return self.second(branch)
        if max(self.stride) > 1:
            # Sliced rather than strided: oneDNN's backward pass of a narrow strided 1x1 convolution corrupts memory.
            x = x[:, :, *(slice(None, None, step) for step in self.stride)]
        return self.second(branch, self.shortcut(x))


def _build_shortcut(kind: Shortcut, in_channels: int, out_channels: int, spatial_dims: int) -> nn.Module | None:
    if kind == "none":
        return None
    if in_channels == out_channels:
        return nn.Identity()
    if kind == "zeros":
        return ZeroChannels(out_channels - in_channels)
    if kind == "projection":
        return ConvNorm(in_channels, out_channels, (1,) * spatial_dims, relu=False)
    conv = CONV[spatial_dims](in_channels, out_channels, 1, bias=False)
    init_he_normal(conv)
    return conv


class ResidualUp(nn.Module):
    """DPUNet's up-sampling module: a 3x3 deconvolution with batch norm, beside a 2x2 one as its shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: tuple[int, ...] = (2, 2)) -> None:
        super().__init__()
        kernel_size, padding = tuple(2 * step - 1 for step in stride), tuple(step - 1 for step in stride)
        self.conv = CONV_TRANSPOSE[len(stride)](
            in_channels, out_channels, kernel_size, stride, padding, padding, bias=False
        )
        self.norm = BatchNorm(out_channels)
        self.shortcut = build_up_conv(in_channels, out_channels, stride)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)).add_(self.shortcut(x)).relu_()
