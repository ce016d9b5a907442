import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import InputError
from pipeline.geometry.windows import compute_windows
from pipeline.inference.inferer import SlabInferer, compute_probabilities
from pipeline.model.ensemble import Ensemble


def make_inferer(context=0, device="cpu", **options):
    return SlabInferer(
        patch_size=[32, 32], tile_size=64, context=context, multiples=[16, 16], device=device, overlap=16, **options
    )


@given(st.integers(1, 3000), st.sampled_from([16, 32]), st.sampled_from([64, 256, 512]))
def test_windows_cover_each_pixel_once_and_away_from_their_edges(length, multiple, max_size):
    windows, (before, after) = compute_windows(length, min_size=64, max_size=max_size, overlap=32, multiple=multiple)
    padded = list(range(-before, length + after))
    assert [pixel for window in windows for pixel in padded[window.input_slice][window.crop_slice]] == list(
        range(length)
    )
    assert [pixel for window in windows for pixel in range(length)[window.output_slice]] == list(range(length))
    (size,) = {len(padded[window.input_slice]) for window in windows}
    assert size % multiple == 0 and 64 <= size <= max_size
    assert all(window.crop_slice.start >= 15 for window in windows[1:])


@pytest.mark.parametrize("shape", [(1, 20, 25), (7, 150, 97), (40, 33, 64)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_windows_over_slices_equal_one_3d_convolution(shape, device):
    torch.manual_seed(0)
    network, image = torch.nn.Conv2d(5, 3, 7, padding=3), torch.randn(1, 1, *shape)
    extended = torch.nn.functional.pad(image, (0, 0, 0, 0, 2, 2), mode="replicate")
    logits = torch.nn.functional.conv3d(extended, network.weight[:, None], network.bias, padding=(0, 3, 3))
    actual = make_inferer(2, device)(image, network.to(device))
    assert torch.allclose(actual.float(), logits.softmax(1)[:, 1:], atol=2e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_all_planes_are_the_mean_of_three_permuted_3d_convolutions(device):
    torch.manual_seed(0)
    network, image = torch.nn.Conv2d(1, 1, 5, padding=2), torch.randn(1, 1, 9, 70, 41)
    planes = [
        torch.nn.functional.conv3d(image, network.weight.unsqueeze(axis), network.bias, padding="same").sigmoid()
        for axis in (2, 3, 4)
    ]
    actual = make_inferer(device=device, all_planes=True)(image, network.to(device))
    assert torch.allclose(actual.float(), sum(planes) / 3, atol=2e-3)


def test_the_batch_shrinks_when_out_of_memory():
    def run_network(batch, max_batch_size):
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError
        return batch

    image = torch.randn(1, 1, 9, 100, 100)
    assert torch.equal(make_inferer()(image, lambda batch: run_network(batch, 2)), image.sigmoid().half())
    with pytest.raises(InputError, match="Out of memory"):
        make_inferer()(image, lambda batch: run_network(batch, 0))


@pytest.mark.parametrize("channels", [1, 3])
def test_an_ensemble_gives_the_mean_probability(channels):
    members, image = [torch.nn.Conv2d(1, channels, 1) for _ in range(3)], 5 * torch.randn(2, 1, 4, 4)
    mean = torch.stack([compute_probabilities(member(image)) for member in members]).mean(0)
    assert torch.allclose(compute_probabilities(Ensemble(members)(image)), mean, atol=1e-6)


@pytest.mark.parametrize("shape", [(3, 20, 25), (150, 40, 97), (70, 70, 16)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_3d_windows_equal_one_convolution(shape, device):
    torch.manual_seed(0)
    network, image = torch.nn.Conv3d(2, 3, 5, padding=2), torch.randn(1, 2, *shape)
    expected = network(image).softmax(1)[:, 1:]
    inferer = SlabInferer(patch_size=[8, 32, 32], tile_size=64, context=0, multiples=[8, 16, 16], device=device)
    assert torch.allclose(inferer(image, network.to(device)).float(), expected, atol=2e-3)
