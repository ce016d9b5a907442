"""The self-attention blocks of Gao et al."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.blocks.criss_cross import criss_cross_attention
from networks.blocks.dimensions import CONV, CONV_FUNCTION

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def full_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each pixel attends to all pixels, by the unscaled dot product. Shapes are as for the criss-cross form."""
    # PyTorch selects a memory-efficient kernel only if Q, K and V have equal channel counts, a multiple of 8.
    channels = value.shape[1]
    padded = (max(query.shape[1], channels) + 7) // 8 * 8
    pixels = (x.flatten(2).transpose(1, 2).unsqueeze(1) for x in (query, key, value))
    q, k, v = (functional.pad(x, [0, padded - x.shape[3]]).contiguous() for x in pixels)
    out = functional.scaled_dot_product_attention(q, k, v, scale=1.0)
    return out[:, 0, :, :channels].transpose(1, 2).reshape_as(value)


class SelfAttention(nn.Module):
    """``x + gamma * attend(Q, K, V)``, where Q, K and V are 1x1 projections of x and gamma starts at 0.

    Args:
        attend: the attention function, which determines the pixels that each pixel attends to.
        covariance: centre Q and K over their channels before the dot product (eq. 1).
    """

    def __init__(
        self, channels: int, attend: Attend = criss_cross_attention, *, covariance: bool = True, spatial_dims: int = 2
    ) -> None:
        super().__init__()
        # An eighth of the channels, as in CCNet, but at least 4: centring a single channel gives zero.
        reduced = max(channels // 8, 4)
        self.query = CONV[spatial_dims](channels, reduced, 1)
        # A bias on K would shift all of a pixel's scores equally, which the softmax cancels.
        self.key = CONV[spatial_dims](channels, reduced, 1, bias=False)
        self.value = CONV[spatial_dims](channels, channels, 1)
        self.gamma = nn.Parameter(torch.zeros(()))
        self.attend = attend
        self.covariance = covariance

    def compute_projection(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of one 1x1 convolution to Q, K and ``gamma * V``, which reads the map only once."""
        weight, bias = self.query.weight, self.query.bias
        assert bias is not None and self.value.bias is not None
        if self.covariance:
            # Eq. 1. Centring is linear, so it is applied to the weights. A centred Q is orthogonal to K's mean.
            weight, bias = weight - weight.mean(0), bias - bias.mean()
        return (
            torch.cat([weight, self.key.weight, self.gamma * self.value.weight]),
            torch.cat([bias, torch.zeros_like(bias), self.gamma * self.value.bias]),
        )

    def forward(self, x: Tensor) -> Tensor:
        widths = [layer.out_channels for layer in (self.query, self.key, self.value)]
        return x + self.attend(*CONV_FUNCTION[x.ndim - 2](x, *self.compute_projection()).split(widths, dim=1))
