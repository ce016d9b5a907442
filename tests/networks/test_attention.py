import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.attention import compute_einsum_attention, use_einsum
from networks.blocks import SelfAttention, criss_cross, criss_cross_attention, full_attention
from networks.blocks.criss_cross_plain import compute_plain_criss_cross


def compute_reference(query, key, value, *, covariance=False, is_full=False):
    pixels = list(itertools.product(*map(range, value.shape[2:])))
    out = torch.zeros_like(value)
    for b, pixel in itertools.product(range(len(value)), pixels):
        attended = (other for other in pixels if is_full or sum(map(int.__ne__, pixel, other, strict=True)) <= 1)
        indices = list(zip(*attended, strict=True))
        q, k = query[b, :, *pixel], key[b][:, *indices]
        if covariance:
            q, k = q - q.mean(), k - k.mean(0)
        out[b, :, *pixel] = value[b][:, *indices] @ (q @ k).softmax(0)  # eq. 1, 2 and 3
    return out


def create_random_maps(batch, reduced, channels, *size, **options):
    return [torch.randn(batch, c, *size, requires_grad=True, **options) for c in (reduced, reduced, channels)]


def assert_same_with_gradients(out, expected, inputs, **tolerances):
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        (out, *torch.autograd.grad(out, inputs, grad)),
        (expected, *torch.autograd.grad(expected, inputs, grad)),
        **tolerances,
    )


@pytest.mark.parametrize(
    "attend", [criss_cross_attention, compute_plain_criss_cross, compute_einsum_attention, full_attention]
)
@pytest.mark.parametrize("shape", [(2, 4, 6, 5, 7), (1, 5, 2, 4, 3), (1, 1, 1, 1, 4), (2, 2, 3, 4, 1), (1, 2, 2, 1, 1)])
def test_matches_a_loop_over_the_equations(attend, shape):
    maps = create_random_maps(*shape, dtype=torch.float64)
    assert_same_with_gradients(attend(*maps), compute_reference(*maps, is_full=attend is full_attention), maps)


@pytest.mark.parametrize("attend", [criss_cross_attention, compute_plain_criss_cross, full_attention])
@pytest.mark.parametrize("shape", [(2, 4, 6, 3, 5, 4), (1, 2, 3, 1, 4, 2), (1, 2, 2, 4, 1, 1)])
def test_volumes_match_a_loop_over_the_equations(attend, shape, monkeypatch):
    monkeypatch.setattr(criss_cross, "SCORES_PER_THREAD", 60)
    maps = create_random_maps(*shape, dtype=torch.float64)
    assert_same_with_gradients(attend(*maps), compute_reference(*maps, is_full=attend is full_attention), maps)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("batch", [1, 3])
def test_any_chunk_size_gives_the_same_result(monkeypatch, layout, batch):
    monkeypatch.setattr(criss_cross, "SCORES_PER_THREAD", 200)
    maps = create_random_maps(batch, 4, 8, 7, 5)
    out = criss_cross_attention(*(x.contiguous(memory_format=layout) for x in maps))
    assert_same_with_gradients(out, compute_reference(*maps), maps)


def test_scores_far_beyond_the_range_of_exp():
    query, key, value = maps = create_random_maps(1, 4, 4, 6, 6)
    out, expected = (attend(20 * query, 20 * key, value) for attend in (criss_cross_attention, compute_reference))
    assert_same_with_gradients(out, expected, maps, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_does_not_round_the_scores(dtype):
    maps = create_random_maps(2, 4, 8, 6, 5, dtype=dtype)
    expected = compute_reference(*(x.float() for x in maps)).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        out = criss_cross_attention(*maps)
    assert_same_with_gradients(out, expected, maps, **({"atol": 2e-2, "rtol": 2e-2} if dtype == torch.bfloat16 else {}))


@pytest.mark.parametrize("covariance", [True, False])
def test_block_matches_the_equations(covariance):
    block, x = SelfAttention(8, covariance=covariance), torch.randn(2, 8, 4, 5)
    assert torch.equal(block(x), x)
    block.gamma.data.fill_(0.5)
    expected = x + block.gamma * compute_reference(block.query(x), block.key(x), block.value(x), covariance=covariance)
    assert_same_with_gradients(block(x), expected, list(block.parameters()), atol=1e-4, rtol=1e-4)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize(("attend", "side"), [(criss_cross_attention, 96), (full_attention, 32)])
def test_the_score_tensor_is_never_materialised(monkeypatch, attend, side):
    monkeypatch.setattr(criss_cross, "SCORES_PER_THREAD", (1 << 16) // torch.get_num_threads())
    maps = create_random_maps(1, 4, 16, side, side)
    with LargestTensor() as largest:
        attend(*maps).sum().backward()
    assert maps[2].numel() <= largest.size < 2 * maps[2].numel()


def test_mismatched_shapes_are_rejected():
    query, key, value = create_random_maps(1, 4, 8, 4, 6)
    with pytest.raises(ValueError, match=r"\(1, 8, 6, 4\)"):
        criss_cross_attention(query, key, value.mT)


def test_the_einsum_baseline_gives_the_same_logits(build_network):
    network, image = build_network("csa_dpunet"), torch.randn(1, 3, 32, 48)
    expected = network(image)
    blocks = [block for block in use_einsum(network).modules() if isinstance(block, SelfAttention)]
    assert [block.attend for block in blocks] == [compute_einsum_attention] * 8
    torch.testing.assert_close(network(image), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda():
    maps = create_random_maps(2, 4, 8, 6, 5, device="cuda")
    assert_same_with_gradients(criss_cross_attention(*maps), compute_reference(*maps), maps, atol=1e-4, rtol=1e-4)
