import pytest
import torch
from torch import nn

from networks.blocks.norm import BatchNorm


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("shape", [(4, 8, 48, 48), (1, 5, 104, 130)])
def test_folded_batch_norm_matches_pytorch(shape, dtype, tolerance):
    folded, reference = BatchNorm(shape[1]), nn.BatchNorm2d(shape[1]).double()
    nn.init.normal_(folded.weight)
    nn.init.normal_(folded.bias)
    reference.load_state_dict(folded.state_dict())
    # Columns differ in their means, so pooling the folded pixels' variances alone would be wrong.
    x = 2 * torch.randn(shape) + torch.arange(shape[3]) % 2 + torch.randn(shape[1], 1, 1)
    x = x.to(dtype, memory_format=torch.channels_last).requires_grad_()
    grad = (torch.randn(shape) + x.detach() / 4).to(dtype)
    assert "Normalise" in BatchNorm(shape[1])(x).grad_fn.name()

    def run_norm(norm, x):
        out = norm(x).mul_(2)
        gradients = torch.autograd.grad(out, [x, *norm.parameters()], grad.to(x.dtype))
        return [t.double() for t in (out, *gradients, *norm.buffers())]

    torch.testing.assert_close(
        run_norm(folded, x), run_norm(reference, x.double()), atol=tolerance, rtol=10 * tolerance
    )
