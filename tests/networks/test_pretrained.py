import pytest
import torch
from safetensors.torch import save_file

from networks import get_network
from networks.pretrained import load_imagenet


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """MONAI's ResNet-34, which names its weights as the published file does, and a file of its random weights."""
    from monai.networks.nets import ResNet

    reference = ResNet(
        "basic", [3, 4, 6, 3], [64, 128, 256, 512], 2, 3, conv1_t_stride=2, feed_forward=False, bias_downsample=False
    )
    reference(torch.randn(2, 3, 64, 64))
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(reference.state_dict(), path)
    return reference.eval(), path


@pytest.mark.parametrize("channels", [3, 1])
def test_the_encoder_becomes_the_published_network(published, channels):
    reference, path = published
    network = get_network("claw_unet", in_channels=channels, out_channels=1, shortcut="projection").eval()
    load_imagenet(network, path)
    image = torch.randn(1, channels, 64, 64)
    expected = reference(image.expand(1, 3, 64, 64))
    torch.testing.assert_close(network.encoder(image)[-1].mean((2, 3)), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "message"), [("dpunet", "has none"), ("claw_unet", "got width=4")])
def test_networks_without_a_matching_encoder_are_rejected(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_imagenet(get_network(name, in_channels=3, out_channels=1, width=4), tmp_path / "unread.safetensors")
