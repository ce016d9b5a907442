"""The building blocks that the networks share."""

from networks.blocks.attention import SelfAttention, full_attention
from networks.blocks.convolutions import ConvNorm
from networks.blocks.criss_cross import criss_cross_attention
from networks.blocks.gates import AttentionGate
from networks.blocks.residual import ResidualBlock, ResidualUp

__all__ = [
    "AttentionGate",
    "ConvNorm",
    "ResidualBlock",
    "ResidualUp",
    "SelfAttention",
    "criss_cross_attention",
    "full_attention",
]
