"""The suite that every network with ``supports_3d`` passes."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from networks import get_network, list_networks
from networks.blocks import SelfAttention
from networks.blocks.dimensions import to_channels_last
from networks.blocks.norm import BatchNorm
from networks.cost import flops_per_pixel
from networks.fusion import for_inference
from networks.registry import get_network_class

VARIANTS = [
    (name, options)
    for name in list_networks()
    if get_network_class(name).supports_3d
    for options in [{}, *[{"planar_levels": 2}] * get_network_class(name).supports_planar_levels]
]


def build_random_network(name, options):
    network = get_network(name, in_channels=2, out_channels=3, spatial_dims=3, width=4, **options)
    for key, parameter in network.named_parameters():
        if key.endswith(("norm.weight", "gamma")):  # They start at zero, which would hide their branches.
            parameter.data.uniform_(0.3, 0.8)
    return network


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_trains_and_fuses_on_volumes(name, options):
    network = build_random_network(name, options)
    depth, height, width = network.size_multiples
    image = to_channels_last(torch.randn(2, 2, depth, height, width * (1 if name == "sa_dpunet" else 2)))
    logits = network(image)
    assert logits.shape == (2, 3, *image.shape[2:])
    logits.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    with torch.no_grad():
        torch.testing.assert_close(for_inference(network, "cpu")(image), network.eval()(image), atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match=f"pad to {2 * depth}x"):
        network(torch.zeros(1, 2, depth + 1, height, width))


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_convolution_flops_match_flop_counter_mode(name, options):
    network = build_random_network(name, options).eval()
    for key, layer in list(network.named_modules()):
        if isinstance(layer, SelfAttention):
            network.set_submodule(key, nn.Identity())
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 2, 16, 16, 32))
    assert flops_per_pixel(network, 2) == counter.get_total_flops() / (16 * 16 * 32)


def test_attention_flops_count_all_three_axes():
    assert flops_per_pixel(SelfAttention(16, spatial_dims=3), 16, size=100) == 2 * (16 * 24 + 298 * 20)


def test_planar_levels_keep_slices_apart():
    network = build_random_network("dpunet", {"planar_levels": 5}).eval()
    image = torch.randn(1, 2, 3, 16, 16)
    with torch.no_grad():
        torch.testing.assert_close(network(image)[:, :, 1:2], network(image[:, :, 1:2]), atol=1e-4, rtol=1e-4)


def test_batch_norm_matches_batch_norm_3d():
    image = to_channels_last(3 * torch.randn(2, 8, 16, 16, 16) + 1).requires_grad_()
    grad, results = torch.randn_like(image), []
    for norm in (BatchNorm(8), nn.BatchNorm3d(8)):
        out = norm(image)
        results.append((out, torch.autograd.grad(out, [image, norm.weight], grad), norm.running_var))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_a_2d_network_rejects_three_dimensions():
    with pytest.raises(ValueError, match="must be 2, got 3"):
        get_network("claw_unet", in_channels=1, out_channels=1, spatial_dims=3)
