import torch
from monai.data import MetaTensor

from pipeline.transforms.intensity import FlattenShading


def test_flattening_damps_a_ramp_and_strengthens_stripes():
    ramp, stripes = torch.linspace(-1, 1, 160)[:, None], torch.tensor([0.1, -0.1] * 64)
    flat = FlattenShading()(MetaTensor((ramp + stripes).expand(3, 1, -1, -1).clone()))
    assert torch.allclose(flat[..., 32:-32, :], 0.4 * ramp[32:-32] + 4 * stripes, atol=0.02)
