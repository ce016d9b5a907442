"""The two main networks alone, as plain eager modules and after for_inference: python -m benchmarks.network_speed

The baseline is the same network in eval mode with contiguous float32 maps and the einsum form of the attention.
"""

import argparse
from functools import partial

import torch

from benchmarks.attention import measure_best_milliseconds, use_einsum
from networks import get_network
from networks.allocator import keep_freed_memory
from networks.fusion import for_inference

# Name, width, input channels, side of the image, and batch sizes.
INFERENCE_CONFIGS = [
    ("claw_unet", 16, 3, 512, (1,)),
    ("claw_unet", 32, 3, 512, (1,)),
    ("csa_dpunet", 8, 5, 96, (1, 8, 16)),
    ("csa_dpunet", 16, 5, 96, (1, 8, 16)),
    ("csa_dpunet", 8, 5, 256, (1,)),
    ("csa_dpunet", 16, 5, 256, (1,)),
]
TRAINING_CONFIGS = [
    ("claw_unet", 16, 3, 192, 4),
    ("claw_unet", 32, 3, 192, 4),
    ("csa_dpunet", 8, 5, 96, 8),
    ("csa_dpunet", 16, 5, 96, 8),
]


def _run_training_step(network: torch.nn.Module, images: torch.Tensor) -> None:
    network.zero_grad()
    network(images).square().mean().backward()


def time_training(args: argparse.Namespace) -> None:
    """Channels-last float32, before and after tuning the allocator."""
    for allocator in ("default allocator", "keep_freed_memory"):
        for name, width, channels, side, batch in TRAINING_CONFIGS:
            network = get_network(name, in_channels=channels, out_channels=1, width=width)
            network.to(args.device, memory_format=torch.channels_last)
            images = torch.randn(batch, channels, side, side).to(args.device, memory_format=torch.channels_last)
            ms = measure_best_milliseconds(partial(_run_training_step, network, images), args.repeats)
            print(f"{allocator}: {name}, width {width}, {batch} patches of {side}: {ms:.0f} ms forward and backward")
        keep_freed_memory()


@torch.no_grad()
def time_inference(args: argparse.Namespace) -> None:
    print(f"{args.dtype}; milliseconds per image at each batch size")
    dtype = getattr(torch, args.dtype)
    best_ms: dict[tuple, list[float]] = {config: [] for config in INFERENCE_CONFIGS}
    for fused in (False, True):
        if fused and args.device == "cpu":  # As in the workflows. It affects the whole process, so baselines run first.
            keep_freed_memory()
        for config in INFERENCE_CONFIGS:
            name, width, channels, side, batches = config
            network = get_network(name, in_channels=channels, out_channels=1, width=width).eval().to(args.device)
            forward = for_inference(network, args.device, dtype) if fused else use_einsum(network)
            images = [torch.randn(batch, channels, side, side, device=args.device) for batch in batches]
            durations = [measure_best_milliseconds(partial(forward, x), args.repeats) / len(x) for x in images]
            best_ms[config].append(min(durations))
            summary = ", ".join(f"{batch}: {ms:.1f}" for batch, ms in zip(batches, durations, strict=True))
            ratio = f"; {best_ms[config][0] / best_ms[config][1]:.2f}x" if fused else ""
            print(f"{'fused' if fused else 'plain'} {name}, width {width}, {side}x{side}: {summary}{ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--training", action="store_true", help="time a training step instead")
    args = parser.parse_args()
    print(f"{args.device}, {torch.get_num_threads()} threads")
    (time_training if args.training else time_inference)(args)


if __name__ == "__main__":
    main()
