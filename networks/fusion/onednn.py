"""oneDNN's convolutions with the sum and the ReLU in the kernel: the operators that ``torch.compile`` emits.

They are not public, so only this file calls them.
"""

import torch
from torch import Tensor

_ops = torch.ops.mkldnn


def is_supported(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether :class:`PackedConv` can be used."""
    if device.type != "cpu" or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _ops._is_mkldnn_bf16_supported())


class PackedConv:
    """A convolution of channels-last maps that keeps its weights in the kernel's native layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: list[int], stride: list[int], groups: int) -> None:
        self.weight, self.bias, self.groups = weight, bias, groups
        self.geometry = (padding, stride, [1] * len(stride), groups)
        self.packed, self.packed_shape = weight, torch.Size()

    def _get_packed_weight(self, x: Tensor) -> Tensor:
        # The best layout depends on the map's size. Any layout gives the same result.
        if x.shape != self.packed_shape:
            self.packed = _ops._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
            self.packed_shape = x.shape
        return self.packed

    def __call__(self, x: Tensor, shortcut: Tensor | None, relu: bool) -> Tensor:
        arguments = (self._get_packed_weight(x), self.bias, *self.geometry)
        if shortcut is None:
            return _ops._convolution_pointwise.default(x, *arguments, "relu" if relu else "none", [], "")
        if self.groups > 1:  # PyTorch has no such kernel, and its fallback fails in bf16.
            x = self(x, None, relu=False).add_(shortcut)
            return x.relu_() if relu else x
        activation = "relu" if relu else None
        return _ops._convolution_pointwise.binary(x, shortcut, *arguments, "add", None, activation, [], "")
