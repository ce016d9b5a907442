"""Criss-cross attention against its standard einsum form: python -m benchmarks.attention

Other benchmarks give a baseline network the einsum form with ``use_einsum(network)``.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from networks.blocks import SelfAttention, criss_cross_attention
from networks.blocks.attention import Attend

# Batch, side, and channels of the query and the value: a whole slice, then the two finest maps of a training step.
SHAPES = [(2, 256, 4, 16), (8, 96, 4, 16), (8, 48, 4, 32)]
TARGETS = {"forward": 5, "forward and backward": 3}  # for the first shape


def compute_einsum_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Stores each pixel's H + W scores and takes one softmax over them."""
    height, width = query.shape[2:]
    diagonal_mask = torch.full((height,), -torch.inf, dtype=query.dtype, device=query.device).diag()[:, None]
    row = torch.einsum("bchw,bchj->bhwj", query, key)
    column = torch.einsum("bchw,bciw->bhwi", query, key) + diagonal_mask
    row, column = torch.cat([row, column], dim=-1).softmax(-1).split([width, height], dim=-1)
    return torch.einsum("bhwj,bchj->bchw", row, value) + torch.einsum("bhwi,bciw->bchw", column, value)


def use_einsum(network: nn.Module) -> nn.Module:
    """Switches every criss-cross block of ``network`` to the einsum form, in place. The weights keep their names."""
    for block in network.modules():
        if isinstance(block, SelfAttention) and block.attend is criss_cross_attention:
            block.attend = compute_einsum_attention
    return network


def measure_best_milliseconds(function: Callable[[], object], repeats: int) -> float:
    """The minimum duration of ``repeats`` calls, after one warm-up call."""
    durations = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return 1000 * min(durations[1:])


def _run_attention(attend: Attend, maps: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    with torch.set_grad_enabled(grad is not None):
        output = attend(*maps)
    return (output,) if grad is None else torch.autograd.grad(output, maps, grad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{args.device}, {torch.get_num_threads()} threads, contiguous float32 maps")
    implementations = criss_cross_attention, compute_einsum_attention
    for shape in SHAPES:
        batch, side, query_channels, channels = shape
        maps = [
            torch.randn(batch, count, side, side, device=args.device, requires_grad=True)
            for count in (query_channels, query_channels, channels)
        ]
        for name, grad in zip(TARGETS, (None, torch.randn_like(maps[2])), strict=True):
            functions = [partial(_run_attention, attend, maps, grad) for attend in implementations]
            torch.testing.assert_close(*(function() for function in functions), atol=1e-3, rtol=1e-3)
            optimized_ms, einsum_ms = (measure_best_milliseconds(function, args.repeats) for function in functions)
            target = f" (target {TARGETS[name]}x)" if shape == SHAPES[0] else ""
            print(
                f"{batch}x{channels}x{side}x{side} {name}: einsum {einsum_ms:.0f} ms, dualclaw {optimized_ms:.0f} ms, "
                f"{einsum_ms / optimized_ms:.1f}x{target}"
            )


if __name__ == "__main__":
    main()
