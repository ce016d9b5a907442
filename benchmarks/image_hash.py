"""Similarities of copies and of distinct images: python benchmarks/image_hash.py SOURCE... [--cases N]"""

import argparse
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from data_prep.discovery.sources import find_cases
from pipeline.metrics.image_hash import compute_image_hash, compute_similarities, select_matches


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def make_photo_copies(array: np.ndarray) -> dict[str, np.ndarray]:
    image, bilinear = Image.fromarray(array), Image.Resampling.BILINEAR
    copies = {
        "JPEG 50": compress_jpeg(image, 50),
        "mirrored, 90 degrees": image.transpose(Image.Transpose.TRANSPOSE),
        "half size": image.reduce(2),
        "256 x 256, JPEG 75": compress_jpeg(image.resize((256, 256)), 75),
        "15 degrees": image.rotate(15, bilinear),
        "33 degrees, expanded": image.rotate(33, bilinear, expand=True),
        "gamma 0.8": image.point(lambda value: 255 * (value / 255) ** 0.8),
    }
    return {name: np.asarray(copy) for name, copy in copies.items()}


def make_volume_copies(array: np.ndarray) -> dict[str, np.ndarray]:
    low, high = np.percentile(array[::2, ::2], [1, 99.9])
    windowed = ((array.clip(low, high) - np.float32(low)) * np.float32(255 / (high - low))).astype(np.uint8)
    slices = [compress_jpeg(Image.fromarray(plane), 75) for plane in windowed.T]
    return {
        "mirrored, 90 degrees": array[::-1].transpose(2, 0, 1),
        "8 bits, JPEG 75": np.stack(slices).T,
        "zoom 0.7": ndimage.zoom(array, 0.7, order=1),
        "zoom 0.5 in plane": ndimage.zoom(array, (0.5, 0.5, 1), order=1, grid_mode=True, mode="nearest"),
    }


def report_similarities(source: Path, case_count: int | None) -> None:
    cases = [case for case in find_cases(source, labelled=False).cases if case.split != "test"][:case_count]
    hashes, results = [compute_image_hash(case.read()) for case in cases], {}
    for index, case in enumerate(cases):
        scan = case.read()
        others = compute_similarities(scan, hashes[:index] + hashes[index + 1 :])
        results.setdefault("nearest distinct image", []).append((others.max(), select_matches(others).any()))
        for name, array in (make_photo_copies if scan.spatial_dims == 2 else make_volume_copies)(scan.array).items():
            similarities = compute_similarities(replace(scan, array=array), hashes)
            results.setdefault(name, []).append((similarities[index], select_matches(similarities)[index]))
    print(source)
    for name, pairs in results.items():
        values, matches = zip(*pairs, strict=True)
        print(f"  {name:24}{min(values):.2f} to {max(values):.2f}, {sum(matches)} of {len(values)} match", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--cases", type=int, help="use only the first N cases of each source")
    args = parser.parse_args()
    for source_path in args.sources:
        report_similarities(source_path, args.cases)
