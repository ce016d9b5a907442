"""Batch norm with faster CPU training on feature maps with few channels.

In channels-last format, each of PyTorch's CPU threads accumulates into a buffer of one value per channel. Below 32
channels those buffers share cache lines, and false sharing stalls the threads. So several neighbouring pixels are
viewed as one pixel with more channels, and their statistics are pooled afterwards.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

MAX_CHANNELS = 32  # exclusive
FOLD = 16  # pixels viewed as one


class BatchNorm(nn.BatchNorm2d):
    """Equivalent to :class:`torch.nn.BatchNorm2d` and ``BatchNorm3d``, with the same state dict."""

    def _check_input_dim(self, x: Tensor) -> None:
        """The convolution before it has checked the shape."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and _should_fold(x)) or self.momentum is None:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        with torch.no_grad():
            means, variances = (self.weight.new_zeros(FOLD * self.num_features) for _ in range(2))
            statistics = torch.batch_norm_update_stats(_fold_pixels(x), means, variances, 0)
            means, variances = (statistic.view(FOLD, -1) for statistic in statistics)
            mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
            count = x[:, 0].numel()
            # Through .data, as PyTorch does: an earlier pass may hold these buffers for its backward pass.
            self.running_mean.data.lerp_(mean, self.momentum)
            self.running_var.data.lerp_(variance * (count / (count - 1)), self.momentum)
            self.num_batches_tracked += 1
        return _Normalise.apply(x, self.weight, self.bias, mean.repeat(FOLD), variance.repeat(FOLD), self.eps)


def _should_fold(x: Tensor) -> bool:
    return (
        type(x) is Tensor  # a MetaTensor wraps each result in a view, which must not be modified in place
        and x.is_cpu
        and x.shape[1] < MAX_CHANNELS
        and x.numel() >= 1 << 16  # below this, the extra calls cost more than they save
        and x[:, 0].numel() % FOLD == 0
        and x.movedim(1, -1).is_contiguous()
    )


def _fold_pixels(x: Tensor) -> Tensor:
    return x.movedim(1, -1).reshape(-1, FOLD * x.shape[1])


class _Normalise(torch.autograd.Function):
    """Normalises x by its own mean and variance, which come repeated for each folded pixel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        weight = weight.repeat(FOLD)
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.eps = eps
        folded = functional.batch_norm(_fold_pixels(x), mean, variance, weight, bias.repeat(FOLD), eps=eps)
        # Detached, because autograd forbids changing a view in place, as the ReLU after this does.
        return folded.as_strided(x.shape, x.stride()).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        grad, scale = _fold_pixels(grad), (variance + ctx.eps).rsqrt()
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            grad, _fold_pixels(x), weight, None, None, mean, scale, True, ctx.eps, [False, True, True]
        )
        d_weight, d_bias = (s.view(FOLD, -1).sum(0) for s in sums)
        # d_x = weight * scale * (grad - (normalised x * d_weight + d_bias) / count)
        scale = weight * scale
        slope, offset = (d.repeat(FOLD) * scale / -x[:, 0].numel() for d in (d_weight, d_bias))
        d_x = functional.batch_norm(_fold_pixels(x), mean, variance, slope, offset, eps=ctx.eps).addcmul_(grad, scale)
        return d_x.as_strided(x.shape, x.stride()), d_weight, d_bias, None, None, None
