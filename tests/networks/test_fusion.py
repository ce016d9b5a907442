import copy

import pytest
import torch
from torch import nn

from networks import list_networks, size_multiple
from networks.fusion import for_inference, onednn

CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])


def compute_relative_error(logits, expected):
    return ((logits.cpu() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", list_networks())
def test_gives_the_same_logits_at_changing_sizes(name, build_network):
    network = build_network(name)
    original_state = copy.deepcopy(network.state_dict())
    fused = for_inference(network.train(), "cpu")
    assert network.training
    torch.testing.assert_close(network.state_dict(), original_state, atol=0, rtol=0)
    side = max(32, size_multiple(name))
    for shape in [(2, 3, side, 2 * side), (1, 3, side, side)]:
        image = torch.randn(shape)
        logits = fused(image)
        assert logits.is_contiguous() and not logits.requires_grad
        assert compute_relative_error(logits, network.eval()(image)) < 1e-4


@pytest.mark.parametrize("name", ["csa_dpunet", "claw_unet", "unet"])
def test_every_batch_norm_is_folded(name, build_network):
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in for_inference(build_network(name), "cpu").modules())


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-2), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("name", list_networks())
def test_other_dtypes_and_devices(name, dtype, tolerance, device, build_network, monkeypatch):
    if dtype == torch.float32:
        monkeypatch.setattr(onednn, "is_supported", lambda *_: False)
    side = max(32, size_multiple(name))
    network, image = build_network(name), torch.randn(1, 3, side, side)
    logits = for_inference(network, device, dtype)(image)
    assert logits.dtype == torch.float32
    assert compute_relative_error(logits, network(image)) < tolerance


def test_a_third_party_network():
    relu = nn.ReLU()
    network = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), relu),
        *(nn.Conv2d(4, 4, 3, padding=2, dilation=2), nn.BatchNorm2d(4), relu),
        *(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4)),
        *(nn.Conv2d(4, 2, 3, stride=2, groups=2), nn.Sequential(nn.Dropout(), nn.BatchNorm2d(2))),
    )
    image = torch.randn(2, 1, 9, 11)
    network(3 * image + 1)
    assert compute_relative_error(for_inference(network, "cpu")(image), network.eval()(image)) < 1e-5
