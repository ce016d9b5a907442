"""Where the network runs, and in which precision."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from data_prep.errors import InputError
from data_prep.utils.console import is_main_process
from pipeline.runtime.options import parse_option


def select_device() -> torch.device:
    """This process's GPU if there is one, else the CPU."""
    return resolve_device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_device(device: torch.device | str) -> torch.device:
    """Validate ``device``, and give a bare ``cuda`` the index of this process's GPU."""
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    index, gpu_count = index or os.environ.get("LOCAL_RANK", "0"), torch.cuda.device_count()
    if kind != "cuda" or not index.isdecimal() or int(index) >= gpu_count:
        available = ", ".join(["cpu", *(f"cuda:{gpu}" for gpu in range(gpu_count))])
        remedy = "Omit --device" + ("." if gpu_count else ", or install a CUDA build of PyTorch.")
        raise InputError(f"There is no device {device} here. Available devices: {available}. {remedy}")
    return torch.device("cuda", int(index))


def select_dtype(device: torch.device | str, precision: str = "auto") -> torch.dtype:
    """The type to compute in. ``auto`` is 16 bits wherever the hardware has them, since emulating them is slower."""
    device = resolve_device(device)
    if (precision := parse_option("precision", precision)) != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def estimate_flops(device: torch.device | str) -> float:
    """Roughly what training achieves per second. It is not timed, so that the same command makes the same plan."""
    if torch.device(device).type == "cuda":
        return 15e12 * get_world_size()
    per_core = 100e9 if select_dtype(device) == torch.bfloat16 else 35e9
    return per_core * torch.get_num_threads() ** 0.8 * get_world_size()


def get_worker_count(device: torch.device | str) -> int:
    """The data loader's process count. On a CPU, workers would only compete with the network for cores."""
    cores = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(12, max(1, cores - 1)) if torch.device(device).type == "cuda" else 0


def get_start_method(workers: int) -> str | None:
    """The workers' start method. Any but fork runs the user's script again in each of them."""
    return "fork" if workers and sys.platform == "linux" else None


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def init_distributed(device: torch.device | str) -> None:
    """Under ``torchrun``, connect to the other processes."""
    device = resolve_device(device)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if get_world_size() > 1 and not dist.is_initialized():
        # The others wait while the first converts the data, which can take hours.
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(hours=12))


@contextmanager
def run_main_process_first() -> Iterator[None]:
    """Run the block in rank 0 first, so that the other ranks find its files."""
    if dist.is_initialized() and not is_main_process():
        dist.barrier()
    yield
    if dist.is_initialized() and is_main_process():
        dist.barrier()


def reduce_max(value: float) -> float:
    """The maximum over all processes, so that all take the same decision."""
    if not dist.is_initialized():
        return value
    shared = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()
