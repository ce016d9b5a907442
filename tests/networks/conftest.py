import pytest
import torch
from torch import nn

from networks import get_network, size_multiple


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def build_network():
    """Builds a small network with randomised norms and residual weights, since their initial values hide bugs."""

    def build_network(name, width=4, **options):
        network = get_network(name, in_channels=3, out_channels=2, width=width, **options)
        with torch.no_grad():
            for layer in network.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.weight.uniform_(0.5, 1.5)
                    layer.bias.normal_(0, 0.2)
                    layer.momentum = 1.0
                elif isinstance(layer, nn.ConvTranspose2d):
                    layer.weight.mul_(torch.rand_like(layer.weight) + 0.5)
                elif hasattr(layer, "gamma"):
                    layer.gamma.fill_(0.7)
            side = max(32 if name == "sa_dpunet" else 64, size_multiple(name))  # Full attention is slow on larger maps.
            network(torch.randn(8 if side == 32 else 4, 3, side, side))
        return network.eval()

    return build_network
