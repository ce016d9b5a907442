"""Criss-cross attention without the H x W x (H + W) score tensor, in 2D and 3D.

The lines along each axis are a batch of 1D attention. Scores are computed for a chunk of lines at a time, in a buffer
that fits the CPU cache, and the backward pass recomputes them. The axes are then merged under one softmax, by their
maximum scores and their sums. Only the pass along the last axis includes the pixel itself.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from networks.blocks.criss_cross_plain import compute_plain_criss_cross

SCORES_PER_THREAD = 1 << 19  # 2 MB: fits one core's cache; smaller chunks add call overhead
SCORES_ON_ACCELERATOR = 1 << 25  # enough to hide the kernel launch latency
LOG2_E = math.log2(math.e)  # scores are kept in base 2, since exp2 is nearly twice as fast as exp


def criss_cross_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each pixel attends to the H + W - 1 pixels of its row and column, by the unscaled dot product (eq. 2 and 3).

    In a volume, with slices before H in each shape, a voxel also attends to its line across the slices.

    Args:
        query, key: ``(B, D, H, W)``.
        value: ``(B, C, H, W)``. The result has its shape and dtype. Half-precision maps are summed in float32.

    Example:
        >>> criss_cross_attention(torch.randn(2, 4, 8, 6), torch.randn(2, 4, 8, 6), torch.randn(2, 16, 8, 6)).shape
        torch.Size([2, 16, 8, 6])
    """
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return compute_plain_criss_cross(query, key, value)
    if query.ndim not in (4, 5) or query.shape != key.shape or query[:, 0].shape != value[:, 0].shape:
        raise ValueError(
            "Expected query and key of shape (B, D, [slices,] H, W) and value of shape (B, C, [slices,] H, W), "
            f"got {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        )
    dtype = torch.promote_types(value.dtype, torch.float32)
    # Plain tensors, because MONAI's MetaTensor overrides the signatures of some methods.
    out = _CrissCross.apply(*(x.as_subclass(Tensor).movedim(1, -1).to(dtype) for x in (query, key, value)))
    return out.movedim(-1, 1).to(value.dtype)


class _CrissCross(torch.autograd.Function):
    """Takes and returns maps with the channels last."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        maps = [query * LOG2_E, key, value]
        outs, maxima, sums = _apply_along_axes(_compute_attention, maps)
        maximum = reduce(torch.maximum, maxima)
        weights = [(axis_maximum - maximum).exp2_() for axis_maximum in maxima]
        total = reduce(torch.add, map(torch.mul, weights, sums, strict=True))
        out = outs[0].mul_(weights[0] / total)
        for axis_out, weight in zip(outs[1:], weights[1:], strict=True):
            out.addcmul_(axis_out, weight / total)
        out = out.contiguous()
        ctx.save_for_backward(*maps, out, maximum + total.log2_())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, out, log_total = ctx.saved_tensors
        # An extra channel on each operand folds into the matrix products the softmax's two subtractions.
        ones = torch.ones_like(log_total)
        pairs = (query, -log_total), (key, ones), (value, ones), (grad, -(grad * out).sum(-1, keepdim=True))
        gradients = _apply_along_axes(_compute_gradients, [torch.cat(pair, dim=-1) for pair in pairs])
        d_query, d_key, d_value = (reduce(Tensor.add_, terms).contiguous() for terms in gradients)
        return d_query, d_key.div_(LOG2_E), d_value


def _apply_along_axes(compute_rows: Callable[..., list[Tensor]], maps: list[Tensor]) -> list[tuple[Tensor, ...]]:
    """Each result of ``compute_rows``, for each spatial axis in the role of the rows."""
    results, row_axis = [], maps[0].ndim - 2
    with torch.autocast(maps[0].device.type, enabled=False):
        for axis in range(row_axis, 0, -1):
            rows = compute_rows(*(x.transpose(axis, row_axis) for x in maps), exclude_self=axis != row_axis)
            results.append([x.transpose(axis, row_axis) for x in rows])
    return list(zip(*results, strict=True))


def _iter_chunks(inputs: list[Tensor], outputs: list[Tensor], buffers: int) -> Iterator[tuple[Tensor, ...]]:
    """Yields a chunk of rows of each map at a time, followed by buffers for their scores."""
    lines = [x.flatten(0, -3) for x in inputs + outputs]
    line_count, length, _ = lines[0].shape
    if lines[0].is_cpu:
        chunk_size = torch.get_num_threads() * max(SCORES_PER_THREAD // (buffers * length**2), 1)
    else:
        chunk_size = max(SCORES_ON_ACCELERATOR // length**2, 1)
    scores = lines[0].new_empty(buffers, min(chunk_size, line_count), length, length)
    for chunk in zip(*(x.split(chunk_size) for x in lines), strict=True):
        yield *chunk, *scores[:, : len(chunk[0])]


def _allocate_rows(like: Tensor, channels: int) -> Tensor:
    """An empty map that is contiguous along its rows: BLAS is several times slower along a short channel axis."""
    return like.new_empty(*like.shape[:-2], channels, like.shape[-2]).mT


def _compute_scores(query: Tensor, key: Tensor, out: Tensor, exclude_self: bool) -> Tensor:
    """Write the scores into ``out``, shaped ``(lines, key, query)``."""
    torch.bmm(key, query.mT, out=out)
    if exclude_self:
        out.diagonal(0, 1, 2).fill_(torch.finfo(out.dtype).min)  # finite, since a column may have only this pixel
    return out


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, *, exclude_self: bool) -> list[Tensor]:
    """Along rows: the weighted sum of values, the maximum score, and the sum of the weights, which peak at 1."""
    results = [_allocate_rows(value, channels) for channels in (value.shape[-1], 1, 1)]
    for q, k, v, out, maximum, total, buffer in _iter_chunks([query, key, value], results, buffers=1):
        scores = _compute_scores(q, k, buffer, exclude_self)
        weights = scores.sub_(torch.amax(scores, 1, keepdim=True, out=maximum.mT)).exp2_()
        torch.sum(weights, 1, keepdim=True, out=total.mT)
        torch.bmm(v.mT, weights, out=out.mT)
    return results


def _compute_gradients(query: Tensor, key: Tensor, value: Tensor, grad: Tensor, *, exclude_self: bool) -> list[Tensor]:
    """Along rows: the gradients of query, key and value. Each argument has the backward pass's extra channel."""
    inputs = [query, key, value, grad]
    results = [_allocate_rows(x, x.shape[-1] - 1) for x in (query, key, value)]
    for q, k, v, g, d_q, d_k, d_v, buffer, d_scores in _iter_chunks(inputs, results, buffers=2):
        weights = _compute_scores(q, k, buffer, exclude_self).exp2_()
        torch.bmm(g[..., :-1].mT, weights.mT, out=d_v.mT)
        torch.bmm(v, g.mT, out=d_scores).mul_(weights)
        torch.bmm(k[..., :-1].mT, d_scores, out=d_q.mT)
        torch.bmm(q[..., :-1].mT, d_scores.mT, out=d_k.mT)
    return results
