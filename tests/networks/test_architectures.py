"""The two main networks against their papers."""

import itertools

import pytest
import torch
from torch.nn import functional

import networks
from networks import get_network
from networks.blocks import AttentionGate, ResidualBlock, SelfAttention
from networks.blocks.convolutions import SubPixelHead


@pytest.mark.parametrize("name", ["dpunet", "csa_dpunet"])
def test_dpunet_is_wired_as_in_figure_1(name, build_network):
    network, image = build_network(name), torch.randn(1, 3, 32, 32)
    x = {"image": image}
    for line in [
        "X00 = image",
        "X10 = D(X00)",
        "X20 = D(X10)",
        "X30 = D(X20)",
        "X40 = D(X30)",
        "X01 = X00",
        "X11 = X10 D(X01)",
        "X21 = X20 D(X11) U(X30)",
        "X31 = X30 D(X21) U(X40)",
        "X22 = X20 X21 U(X31)",
        "X12 = X10 X11 U(X21)",
        "X13 = X10 X11 X12 U(X22)",
        "X02 = X00 X01 U(X12)",
        "X03 = X00 X01 X02 U(X13)",
    ]:
        node, _, *terms = line.split()
        inputs = [x[term] if term in x else network.edges[f"{term[2:-1]}_{node}"](x[term[2:-1]]) for term in terms]
        x[node] = network.nodes[node](torch.cat(inputs, dim=1))
    assert (len(network.nodes), len(network.edges)) == (14, 14)
    assert torch.equal(network(image), network.head(x["X03"]))


def test_attention_follows_the_seven_up_modules_and_is_the_bottleneck():
    names = [name for name, m in networks.CSADPUNet(width=4).named_modules() if isinstance(m, SelfAttention)]
    ups = ["X30_X21", "X40_X31", "X31_X22", "X21_X12", "X22_X13", "X12_X02", "X13_X03"]
    assert names == [*(f"edges.{up}.1" for up in ups), "nodes.X40"]


def test_the_three_input_gate_matches_equation_3():
    gate = AttentionGate(6 + 3, 8)
    x, y, g = (torch.randn(1, channels, 3, 4) for channels in (6, 3, 8))
    (w_x, w_y), w_g = gate.skip.weight.squeeze().split([6, 3], dim=1), gate.decoder.weight.squeeze()
    out = gate(torch.cat([x, y], dim=1), g)
    for i, j in itertools.product(range(3), range(4)):
        x_i, y_i, g_i = (features[0, :, i, j] for features in (x, y, g))
        hidden = (w_x @ x_i + w_y @ y_i + w_g @ g_i + gate.decoder.bias).relu()
        alpha = (gate.psi.weight.squeeze() @ hidden + gate.psi.bias).sigmoid()
        torch.testing.assert_close(out[0, :, i, j], torch.cat([alpha * x_i, alpha * y_i, g_i]))


def test_the_encoder_is_resnet_34():
    encoder = networks.ClawUNet(shortcut="projection").encoder
    assert sum(p.numel() for p in encoder.parameters()) == 21_797_672 - 513_000  # published, less the classifier
    shapes = [tuple(x.shape[1:3]) for x in encoder(torch.zeros(1, 3, 64, 64))]
    assert shapes == [(64, 32), (64, 16), (128, 8), (256, 4), (512, 2)]


def test_a_residual_block_starts_as_its_shortcut():
    x = torch.rand(2, 4, 6, 6)
    assert torch.equal(ResidualBlock(4, 4)(x), x)
    expected = torch.cat([x[:, :, ::2, ::2], torch.zeros(2, 4, 3, 3)], dim=1)
    assert torch.equal(ResidualBlock(4, 8, stride=2, shortcut="zeros")(x), expected)


def test_the_head_is_a_deconvolution():
    head, x = SubPixelHead(5, 3), torch.randn(2, 5, 4, 7)
    torch.testing.assert_close(head(x), functional.conv_transpose2d(x, head.weight, head.bias, 2, padding=1))


@pytest.mark.parametrize("name", ["dpunet", "csa_dpunet", "claw_unet"])
def test_deep_supervision_is_only_for_training(name, build_network):
    network, image = build_network(name, deep_supervision=True), torch.randn(2, 3, 32, 64)
    assert network(image).shape == (2, 2, 32, 64)
    assert [x.shape for x in network.train()(image)] == [(2, 2, 32, 64), (2, 2, 16, 32), (2, 2, 8, 16)]


@pytest.mark.parametrize("name", ["csa_dpunet", "claw_unet"])
def test_trains_under_autocast(name, build_network):
    network = build_network(name).train()
    with torch.autocast("cpu", torch.bfloat16):
        loss = network(torch.randn(2, 3, 32, 32)).float().square().mean()
    loss.backward()
    assert all(p.grad.isfinite().all() for p in network.parameters())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("clawunet", {}, "Choose from .*claw_unet"),
        ("ynet", {"spatial_dims": 3}, "must be 2, got 3"),
        ("dpunet", {"width": 0}, "width .* got 0"),
        ("claw_unet", {"shortcut": "zero"}, "got 'zero'"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(name, options, message):
    with pytest.raises(ValueError, match=message):
        get_network(name, in_channels=1, out_channels=1, **options)


@pytest.mark.parametrize("name", ["csa_dpunet", "claw_unet"])
def test_trains_on_the_metatensors_of_a_stock_bundle(name, build_network):
    from monai.data import MetaTensor

    network, image = (
        build_network(name, width=8).train().to(memory_format=torch.channels_last),
        torch.randn(2, 3, 64, 64),
    )
    logits, expected = network(MetaTensor(image)), network(image)
    assert isinstance(logits, MetaTensor)
    torch.testing.assert_close(logits.as_tensor(), expected, atol=1e-3, rtol=1e-3)
    gradients = [torch.autograd.grad(x.square().mean(), network.parameters()) for x in (logits.as_tensor(), expected)]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)
