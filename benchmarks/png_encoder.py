"""CPU time and file size of write_png, Pillow and imagecodecs: python benchmarks/png_encoder.py PHOTO MASK"""

import argparse
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from data_prep.io.photos import read_pixels, write_png


def write_with_pillow(path: Path, array: np.ndarray, **options: int) -> None:
    Image.fromarray(array).save(path, compress_level=1, **options)


def write_with_imagecodecs(path: Path, array: np.ndarray, **options: int) -> None:
    path.write_bytes(imagecodecs.png_encode(array, level=1, **options))


# Each library runs at its fastest compression level, with its default strategy and with run-length encoding.
UP_FILTER, RLE = imagecodecs.PNG.FILTER.UP, imagecodecs.PNG.STRATEGY.RLE
WRITERS = {
    "write_png": write_png,
    "Pillow": write_with_pillow,
    "Pillow, RLE": partial(write_with_pillow, compress_type=int(RLE)),
    "imagecodecs": write_with_imagecodecs,
    "imagecodecs, Up": partial(write_with_imagecodecs, filter=UP_FILTER),
    "imagecodecs, Up, RLE": partial(write_with_imagecodecs, filter=UP_FILTER, strategy=RLE),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path, nargs="+", help="8-bit images: Pillow cannot write 16-bit colour")
parser.add_argument("--repeats", type=int, default=5, help="the median of this many runs is reported")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as directory:
    output_path = Path(directory) / "output.png"
    for image_path in arguments.images:
        pixels, _ = read_pixels(image_path)
        print(image_path.name, pixels.shape, pixels.dtype)
        for name, write_image in WRITERS.items():
            timer = timeit.Timer(partial(write_image, output_path, pixels), timer=time.process_time)
            seconds = np.median(timer.repeat(arguments.repeats, number=1))
            np.testing.assert_array_equal(read_pixels(output_path)[0], pixels)
            print(f"  {name:22}{1000 * seconds:7.1f} ms {output_path.stat().st_size / 1e6:7.3f} MB", flush=True)
