"""One 512x512 photo through a loaded Segmenter, against plain fp32 eager: python -m benchmarks.segment_photo

The baseline is the same network as PyTorch runs it by default, with the same intensities and threshold. The two
alternate for two rounds, and the faster round of each counts.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import ensure_sample_model, generate_samples


def time_segmentation(model: Path, photo: Path, precision: str | None) -> tuple[float, np.ndarray]:
    """The median milliseconds of 30 calls, and the mask. If ``precision`` is None, the baseline is timed."""
    import torch
    from monai.transforms import NormalizeIntensity

    from networks.allocator import keep_freed_memory
    from pipeline import Segmenter
    from pipeline.model import Model
    from pipeline.runtime.devices import select_device
    from pipeline.transforms.intensity import FlattenShading

    loaded, device, normalise = Model.load(model), select_device(), NormalizeIntensity(channel_wise=True)
    network = loaded.load_network().to(device)

    @torch.no_grad()
    def segment_eagerly(pixels: np.ndarray) -> np.ndarray:
        image = normalise(torch.tensor(pixels).permute(2, 0, 1).float().contiguous())[None]
        if loaded.plan.channel.flatten_shading:
            image = FlattenShading()(image)
        return (network(image.as_tensor().to(device)).sigmoid()[0, 0] > loaded.threshold).cpu().numpy()

    if precision:
        keep_freed_memory()
    segment = Segmenter(model, trial=True, precision=precision) if precision else segment_eagerly
    pixels, durations = np.asarray(Image.open(photo)), []
    for _ in range(33):
        start = time.perf_counter()
        mask = segment(pixels)
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations[3:]), mask > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a photo model (default: one trained for 3 minutes on the sample)")
    parser.add_argument("--precision", default="auto", help="for dualclaw; fp32 is the path of processors without bf16")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model = args.model or ensure_sample_model("vessels", Path(directory))
        (photo,) = generate_samples("vessels", Path(directory) / "photo", (512, 512)).iterdir()
        # One process per round, since keep_freed_memory changes the allocator of the whole process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            precisions = (None, args.precision) * 2
            results = list(pool.map(partial(time_segmentation, model, photo), precisions))
    (eager_ms, eager_mask), (fast_ms, fast_mask) = (min(results[side::2], key=itemgetter(0)) for side in (0, 1))
    print(f"Pixels on which the masks differ, small-component removal included: {np.mean(fast_mask != eager_mask):.3%}")
    print(f"plain eager {eager_ms:.0f} ms, Segmenter {fast_ms:.0f} ms, speed-up: {eager_ms / fast_ms:.2f}")


if __name__ == "__main__":
    main()
