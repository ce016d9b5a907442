"""Additive attention gates on skip connections."""

import torch
from torch import Tensor, nn

from networks.blocks.convolutions import init_he_normal
from networks.blocks.dimensions import CONV


class AttentionGate(nn.Module):
    """Weights each pixel of the skip maps by one learned coefficient, and concatenates them with the decoder's map.

    With the encoder's map x as the only skip this is the gate of Oktay et al. With x and the claw's map y it is
    equation 3 of Yao et al.: ``skip`` holds W_x and W_y side by side, and ``decoder`` holds W_g and b_g.
    """

    def __init__(self, skip_channels: int, decoder_channels: int, spatial_dims: int = 2) -> None:
        super().__init__()
        hidden = max(decoder_channels // 2, 4)
        self.skip = CONV[spatial_dims](skip_channels, hidden, 1, bias=False)
        self.decoder = CONV[spatial_dims](decoder_channels, hidden, 1)
        self.psi = CONV[spatial_dims](hidden, 1, 1)
        init_he_normal(self.skip)

    def forward(self, skip: Tensor, decoder: Tensor) -> Tensor:
        alpha = self.psi(self.skip(skip).add_(self.decoder(decoder)).relu_()).sigmoid()  # eq. 3
        return torch.cat([skip * alpha, decoder], dim=1)


class Concatenate(nn.Module):
    """An ordinary skip connection, instead of a gate."""

    def forward(self, skip: Tensor, decoder: Tensor) -> Tensor:
        return torch.cat([skip, decoder], dim=1)
