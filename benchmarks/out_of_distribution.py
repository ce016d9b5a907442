"""Accuracy of the status: python -m benchmarks.out_of_distribution MODEL CASES.csv DATA --work DIRECTORY

Segments the real test cases of CASES.csv, which should be `ok`, and out-of-distribution inputs, which should not.
DATA is the directory of public data sets. The limits were chosen on the tuning kinds alone. Corruptions are applied to
a training case, so that the test cases stay independent of them.
"""

import argparse
import csv
import io
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw
from scipy import ndimage

from benchmarks.common import DUALCLAW, generate_samples
from data_prep.discovery.sources import find_cases
from data_prep.images import read_scan
from data_prep.io.volumes import write_nifti
from data_prep.scan import Scan

RANDOM = np.random.default_rng(0)


def generate_volumes(base: Scan, data_directory: Path, work_directory: Path) -> Iterator[tuple[str, Scan]]:
    array = base.array.astype(np.float32)
    brain = read_scan(data_directory / "dicom/tilted_uneven")
    yield "tuning/brain", replace(brain, array=brain.array[::2, ::2], affine=brain.affine @ np.diag([2, 2, 1, 1]))
    yield "held_out/abdomen", read_scan(data_directory / "dicom/abdomen_jpeg2000")
    yield (
        "held_out/synthetic_pelvis",
        read_scan(*generate_samples("ct", work_directory / "sample", (384, 384, 50)).iterdir()),
    )
    hippocampus = read_scan(min((data_directory / "hippocampus_mr/images").iterdir())).array
    hippocampus = ndimage.zoom(hippocampus / hippocampus.max(), np.divide(array.shape, hippocampus.shape), order=1)
    arrays = {
        "tuning/noise": RANDOM.normal(30, 100, array.shape),
        "tuning/water": RANDOM.normal(0, 5, array.shape),
        "tuning/one_slice": array[..., array.shape[2] // 2, None],
        "held_out/air": RANDOM.normal(-1000, 5, array.shape),
        "held_out/mr_as_hu": 300 * hippocampus - 120,
        "held_out/inverted_contrast": np.where(array > -300, 40 - array, array),
        "held_out/shuffled_slices": RANDOM.permutation(array, axis=2),
        "held_out/hu_offset_100": array + 100,
        "held_out/windowed_to_8_bits": np.interp(array, [-160, 240], [0, 255]),
        "held_out/metal_streaks": array + 150 * np.sin(np.indices(array.shape)[:2].sum(0) / 4),
        "held_out/half_missing": np.where(np.arange(array.shape[2]) < array.shape[2] // 2, array, 0),
        "held_out/blur_10_mm": ndimage.gaussian_filter(array, np.divide(10, base.spacing)),
    }
    yield from ((name, replace(base, array=values)) for name, values in arrays.items())


def generate_photos(base: Scan, data_directory: Path, work_directory: Path) -> Iterator[tuple[str, np.ndarray]]:
    array, (height, width) = base.array, base.shape

    def resize_image(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))

    jpeg, page = io.BytesIO(), Image.new("RGB", (width, height), tuple(map(int, array.mean((0, 1)))))
    Image.fromarray(array).save(jpeg, "JPEG", quality=4)
    text = "Fundus photography, consent form, page 1\n" * 25
    ImageDraw.Draw(page).multiline_text((20, 20), text, "black", font_size=32)
    (synthetic_path,) = generate_samples("vessels", work_directory / "sample", (height, width)).iterdir()
    yield from {
        "tuning/blur_4_px": ndimage.gaussian_filter(array, (4, 4, 0)),
        "tuning/blur_10_px": ndimage.gaussian_filter(array, (10, 10, 0)),
        "tuning/noise": RANDOM.normal(array.mean((0, 1)), 30, array.shape),
        "tuning/uniform": np.broadcast_to(array.mean((0, 1)), array.shape),
        "held_out/motion_blur": ndimage.uniform_filter1d(array, 31, axis=1),
        "held_out/sensor_noise": RANDOM.normal(array, 15),
        "held_out/jpeg_quality_4": np.asarray(Image.open(jpeg)),
        "held_out/overexposed": array * 4.0,
        "held_out/negative": 255 - array,
        "held_out/bgr": array[..., ::-1],
        "held_out/half_occluded": array * (np.arange(height) > height // 2)[:, None, None],
        "held_out/magnified_4x": resize_image(array[tuple(slice(3 * size // 8, 5 * size // 8) for size in base.shape)]),
        "held_out/text": np.asarray(page),
        "held_out/coffee_cup": resize_image(skimage.data.coffee()),
        "held_out/cat": resize_image(skimage.data.chelsea()),
        "held_out/synthetic_outer_eye": read_scan(synthetic_path).array,
    }.items()


def write_inputs(base: Scan, data_directory: Path, work_directory: Path) -> None:
    if base.spatial_dims == 2:
        for name, pixels in generate_photos(base, data_directory, work_directory):
            (path := work_directory / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(path, compress_level=1)
    else:
        for name, scan in generate_volumes(base, data_directory, work_directory):
            write_nifti(work_directory / f"{name}.nii.gz", scan.array.astype(np.int16), scan.affine, modality="ct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "cases", "data"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a new directory for the inputs and their results")
    args = parser.parse_args()
    base = next(case for case in find_cases(args.cases, labelled=True).cases if case.split != "test").read()
    write_inputs(base, args.data, args.work)
    commands = {"test": ["evaluate", args.cases]}
    commands |= {kind: ["segment", args.work / kind] for kind in ("tuning", "held_out")}
    for kind, command in commands.items():
        output_directory = args.work / "results" / kind
        subprocess.run([*DUALCLAW, *command, "--model", args.model, "--out", output_directory], capture_output=True)
        with (output_directory / "results.csv").open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        print(f"{kind}: {sum(row['status'] == 'ok' for row in rows)} of {len(rows)} ok")
        for row in rows:
            print(f"  {row['case']}: {row['status']}. {row['reason']}")


if __name__ == "__main__":
    main()
