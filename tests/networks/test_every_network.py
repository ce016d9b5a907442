"""The suite that every network in the registry passes."""

import inspect

import pytest
import torch
from torch.nn import functional

from networks import get_network, list_networks, size_multiple
from networks.nets.resnet import ResNet34Encoder
from networks.registry import supports_deep_supervision, supports_imagenet_weights

pytestmark = pytest.mark.parametrize("name", list_networks())


def get_side(name):
    return max(32, size_multiple(name))


def test_declared_capabilities_match_the_network(name):
    network = get_network(name, in_channels=3, out_channels=2, width=4)
    encoder = getattr(network, "encoder", None)
    assert supports_imagenet_weights(name) == (isinstance(encoder, ResNet34Encoder) and encoder.shortcut != "none")
    assert supports_deep_supervision(name) == ("deep_supervision" in inspect.signature(type(network)).parameters)
    if supports_deep_supervision(name):
        side = get_side(name)
        network = get_network(name, in_channels=3, out_channels=2, width=4, deep_supervision=True)
        assert [x.shape[-1] for x in network(torch.randn(2, 3, side, side))] == [side, side // 2, side // 4]


def test_takes_any_multiple_of_its_size_and_returns_logits(name):
    network = get_network(name, in_channels=5, out_channels=3, width=5).eval()
    step = size_multiple(name)
    assert network(torch.randn(1, 5, step, 3 * step)).shape == (1, 3, step, 3 * step)
    with pytest.raises(ValueError, match=f"pad to {step}x{2 * step}"):
        network(torch.randn(1, 5, step, step + 1))


def test_every_parameter_gets_a_gradient(name, build_network):
    network = build_network(name, width=8).train()
    network(torch.randn(2, 3, get_side(name), 2 * get_side(name))).square().mean().backward()
    for key, parameter in network.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key
        assert parameter.grad.any() or key.endswith("bias"), key  # a norm cancels the bias before it


def test_saved_weights_give_the_same_logits(name, build_network, tmp_path):
    network, image = build_network(name), torch.randn(1, 3, get_side(name), get_side(name))
    torch.save(network.state_dict(), tmp_path / "model.pt")
    loaded = get_network(name, in_channels=3, out_channels=2, width=4).eval()
    loaded.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert torch.equal(loaded(image), network(image))


def create_noisy_blocks(count, side):
    """Noise is as strong as the contrast, so a threshold on single pixels has an accuracy of 69%."""
    reference = (
        (torch.rand(count, 1, side // 8, side // 8) > 0.5).float().repeat_interleave(8, 2).repeat_interleave(8, 3)
    )
    return reference - 0.5 + torch.randn_like(reference), reference


def test_learns_a_small_task(name):
    network = get_network(name, in_channels=1, out_channels=1, width=4)
    optimiser = torch.optim.Adam(network.parameters(), 2e-2, fused=True)
    for step in range(70):
        optimiser.param_groups[0]["lr"] = 2e-2 * min(1, 2 - step / 35)  # The norms' running statistics converge.
        image, reference = create_noisy_blocks(4, get_side(name))
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(network(image), reference).backward()
        optimiser.step()
    image, reference = create_noisy_blocks(8, get_side(name))
    assert ((network.eval()(image) > 0) == reference).float().mean() > 0.78
