"""The convolution units that the networks are built from."""

from torch import Tensor, nn
from torch.nn import functional

from networks.blocks.dimensions import CONV, CONV_TRANSPOSE, Conv, ConvTranspose
from networks.blocks.norm import BatchNorm


class ConvNorm(nn.Module):
    """``relu(norm(conv(x)) + shortcut)``: the unit that :func:`networks.fusion.for_inference` fuses into a kernel.

    Args:
        kernel_size: a value for each spatial axis, or the side of a 2D kernel.
        start_at_zero: the norm's scale starts at 0, so a residual block starts as its shortcut alone.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...] = 3,
        *,
        stride: int | tuple[int, ...] = 1,
        groups: int = 1,
        relu: bool = True,
        start_at_zero: bool = False,
    ) -> None:
        super().__init__()
        kernel = (kernel_size,) * 2 if isinstance(kernel_size, int) else kernel_size
        padding = tuple(size // 2 for size in kernel)
        self.conv = CONV[len(kernel)](in_channels, out_channels, kernel, stride, padding, groups=groups, bias=False)
        self.norm = BatchNorm(out_channels)
        self.relu = relu
        if start_at_zero:
            nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = self.norm(self.conv(x))
        if shortcut is not None:
            x = x.add_(shortcut)
        return x.relu_() if self.relu else x


class SubPixelHead(nn.ConvTranspose2d):
    """A 4x4 deconvolution with stride 2. Each of a cell's four pixels has its own weights, for 1-pixel lines.

    It is computed as a 2x2 convolution to those four pixels, which is several times faster with so few outputs.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 4, 2, padding=1)
        nn.init.normal_(self.weight, std=0.1 / in_channels**0.5)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        assert self.bias is not None
        taps = self.weight.reshape(self.in_channels, self.out_channels, 2, 2, 2, 2)  # cell, pixel, cell, pixel
        weight = taps.flip(2, 4).permute(1, 3, 5, 0, 2, 4).flatten(0, 2)
        pixels = functional.pixel_shuffle(functional.conv2d(x, weight, padding=1).contiguous(), 2)
        return pixels[:, :, 1:-1, 1:-1] + self.bias[:, None, None]


def build_double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    """U-Net's stage: two 3x3 convolutions, each with batch norm and ReLU."""
    return nn.Sequential(ConvNorm(in_channels, out_channels), ConvNorm(out_channels, out_channels))


def build_up_conv(in_channels: int, out_channels: int, stride: tuple[int, ...] = (2, 2)) -> ConvTranspose:
    """A deconvolution as large as its stride. Its taps are initialised equal, which avoids checkerboard artefacts."""
    layer = CONV_TRANSPOSE[len(stride)](in_channels, out_channels, stride, stride, bias=False)
    init_he_normal(layer)
    layer.weight.data.copy_(layer.weight.data[(slice(None),) * 2 + (slice(1),) * len(stride)].clone())
    return layer


def init_he_normal(layer: Conv | ConvTranspose) -> None:
    """He initialisation, for a layer that no norm follows and whose taps do not overlap if it is transposed."""
    fan_in = layer.in_channels if layer.transposed else layer.weight[0].numel()
    nn.init.normal_(layer.weight, std=(2 / fan_in) ** 0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
