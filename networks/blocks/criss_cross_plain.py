"""Criss-cross attention in operators that TorchScript and ONNX support."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_plain_criss_cross(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The same function as :func:`networks.blocks.criss_cross_attention`, for maps of any size once exported.

    A trace keeps a loop over chunks of lines, so its memory stays bounded. ``torch.export`` cannot keep a loop of
    unknown length, and holds the scores of one direction at a time.
    """
    attend = torch.jit.script(_compute_in_chunks) if torch.jit.is_tracing() else _compute_attention
    row_axis = query.ndim - 2
    query, key, value = [x.permute(0, *range(2, x.ndim), 1) for x in (query, key, value)]
    out, log_total = attend(query, key, value, False)
    for axis in range(1, row_axis):
        axis_query, axis_key, axis_value = (x.transpose(axis, row_axis) for x in (query, key, value))
        results = attend(axis_query, axis_key, axis_value, True)
        axis_out, axis_log = (x.transpose(axis, row_axis) for x in results)
        out = axis_out + (out - axis_out) * (log_total - axis_log).sigmoid()
        log_total = torch.maximum(log_total, axis_log) + functional.softplus(-(log_total - axis_log).abs())
    return out.permute(0, row_axis + 1, *range(1, row_axis + 1))


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, exclude_self: bool) -> tuple[Tensor, Tensor]:
    """Attention along the rows of maps with the channels last, and the log of each softmax's denominator."""
    scores = query @ key.transpose(-2, -1)
    if exclude_self:
        index = torch.arange(scores.shape[-1], device=scores.device)
        scores = scores.masked_fill(index.unsqueeze(1) == index, -6e4)  # the lowest round number that float16 holds
    weights = scores.softmax(-1)
    # The maximum weight is exp(maximum score) / denominator. This saves a second exponential of every score.
    return weights @ value, scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()


def _compute_in_chunks(query: Tensor, key: Tensor, value: Tensor, exclude_self: bool) -> tuple[Tensor, Tensor]:
    outs, logs = [], []
    for start in range(0, query.shape[1], 16):
        stop = start + 16
        out, log = _compute_attention(query[:, start:stop], key[:, start:stop], value[:, start:stop], exclude_self)
        outs.append(out)
        logs.append(log)
    return torch.cat(outs, 1), torch.cat(logs, 1)
