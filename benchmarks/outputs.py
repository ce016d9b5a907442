"""The cost of measurements and the report, compared with writing only the mask.

python benchmarks/outputs.py                              # synthetic cases, with and without small components
python benchmarks/outputs.py --report 500                 # writing and opening a report of that many cases
python benchmarks/outputs.py --scan SERIES --model MODEL  # their fraction of a whole `dualclaw segment`
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import timeit
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from timing import time_command

from data_prep.annotations.mask_files import write_mask
from data_prep.masks import read_mask
from data_prep.scan import Scan
from pipeline.outputs import OutputDirectory
from pipeline.outputs.records import ResultCache, read_settings
from pipeline.outputs.report import write_report

SHAPES = ("200x200x50", "512x512x300", "512x512x1000", "1000x1000", "2336x3504")
SMALL_COMPONENT_COUNT = 5000
CASE: Any = SimpleNamespace(name="case", source="drawn", fingerprint="", series=None)


def draw_ct(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Scan, np.ndarray]:
    """A noisy body with a tumour of 80 x 60 x 90 mm."""
    x, y = np.ogrid[: shape[0], : shape[1]]
    body = np.hypot(x / shape[0] - 0.5, 1.3 * (y / shape[1] - 0.5)) < 0.45
    plane = np.where(body, rng.normal(30, 20, body.shape), -1000)
    image, mask = np.empty(shape, np.int16, "F"), np.empty(shape, np.uint8, "F")
    image[:] = np.asfortranarray(plane, np.int16)[..., None]
    radius_squared = np.asfortranarray(((x - shape[0] / 2) / 50) ** 2 + ((y - shape[1] / 2) / 37.5) ** 2)
    for k in range(shape[2]):
        mask[..., k] = radius_squared <= 1 - ((k - shape[2] / 2) / 18) ** 2
    return Scan(array=image, affine=np.diag([-0.8, -0.8, 2.5, 1]), modality="ct"), mask


def draw_photo(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Scan, np.ndarray]:
    """Random-walk vessels that cover about a tenth of a noisy image."""
    canvas, scale = Image.new("L", shape[::-1]), min(shape) / 1000
    for _ in range(40):
        heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.15, 60).cumsum()
        path = rng.random(2) * shape[::-1] + 10 * scale * np.stack([np.cos(heading), np.sin(heading)], 1).cumsum(0)
        ImageDraw.Draw(canvas).line(path.ravel().tolist(), 1, round(rng.uniform(2, 12) * scale), "curve")
    mask = np.array(canvas)
    image = rng.integers(0, 12, (*shape, 3), np.uint8) + np.array([[200, 110, 70], [140, 50, 40]], np.uint8)[mask]
    return Scan(array=image, affine=np.eye(4), modality="photo"), mask


def draw_case(size: str, component_count: int = 0) -> tuple[Scan, np.ndarray]:
    shape, rng = tuple(map(int, size.split("x"))), np.random.default_rng(0)
    scan, mask = (draw_ct if len(shape) == 3 else draw_photo)(shape, rng)
    for corner in rng.integers(0, shape, (component_count, len(shape))):
        mask[tuple(slice(start, start + rng.integers(1, 4)) for start in corner)] = 1
    return scan, mask


def measure_seconds(function: Callable[[], object]) -> float:
    return timeit(function, "import gc; gc.enable()", number=1)


def write_outputs(out: Path, scan: Scan, mask: np.ndarray, **options: Any) -> None:
    with OutputDirectory(out, label_names={1: "label"}, **options) as directory:
        directory.add_case(CASE, scan, mask)
        directory.close()


def time_case(size: str, component_count: int, directory: Path) -> None:
    scan, mask = draw_case(size, component_count)
    first, *later = (measure_seconds(lambda n=n: write_outputs(directory / str(n), scan, mask)) for n in range(3))
    mask_seconds = measure_seconds(lambda: write_mask(directory / "mask", mask, scan))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{size:>14}{component_count:>12}{mask_seconds:>12.3f}{min(later):>13.3f}{first:>20.3f}{peak:>9.0f}")


def time_report(case_count: int, directory: Path) -> None:
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        *root_flags,
    ]

    def open_page(page: Path) -> float:
        output_flags = [f"--user-data-dir={directory / 'profile'}", f"--screenshot={directory / 'page.png'}"]
        return time_command([shutil.which("chromium") or "chromium", *flags, *output_flags, page.as_uri()]).seconds

    for size in ("512x512x300", "1000x1000"):
        write_outputs(directory / size, *draw_case(size))
        cache = ResultCache(directory / size, read_settings(directory / size))
        record = cache.find_reusable(CASE.name, "source ")
        for count in (1, case_count):
            page = directory / f"{count}.html"
            records = [replace(record, name=f"case {n}") for n in range(count)]
            write = partial(write_report, page, records, lambda _, cache=cache: cache.load_view(CASE.name))
            seconds = measure_seconds(write)
            print(f"{count} x {size}: {page.stat().st_size / 1e6:.0f} MB, written in {seconds:.1f} s.", end=" ")
            print(f"Chromium starts and shows it in {min(open_page(page) for _ in range(2)):.1f} s.")


def time_segment_overhead(source: Path, model: Path, directory: Path) -> None:
    from data_prep.images import read_scan

    command = [sys.executable, "-m", "pipeline.cli", "segment", source, "--model", model, "--out", directory / "out"]
    total = time_command(command).seconds
    scan = read_scan(source)
    mask = read_mask(next((directory / "out/masks").iterdir()), scan)
    overhead = measure_seconds(lambda: write_outputs(directory / "again", scan, mask, write_masks=False))
    fraction = overhead / (total - overhead)
    print(f"dualclaw segment on {scan.shape}: {total:.2f} s.")
    print(f"Measurements and report, with their imports: {overhead:.2f} s, which adds {fraction:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=int, metavar="CASES")
    parser.add_argument("--scan", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--case", nargs=2, metavar=("SIZE", "COMPONENTS"), help="one row of the table")
    args = parser.parse_args()
    if bool(args.scan) != bool(args.model):
        parser.error("--scan and --model go together")
    with tempfile.TemporaryDirectory() as directory:
        if args.report:
            time_report(args.report, Path(directory))
        elif args.model:
            time_segment_overhead(args.scan, args.model, Path(directory))
        elif args.case:
            time_case(args.case[0], int(args.case[1]), Path(directory))
        else:
            print("          size  components  mask alone  all outputs  first with imports  peak MB", flush=True)
            for size in SHAPES:
                for component_count in (0, SMALL_COMPONENT_COUNT):
                    subprocess.run([sys.executable, __file__, "--case", size, str(component_count)], check=True)


if __name__ == "__main__":
    main()
