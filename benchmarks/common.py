"""The commands and inputs that several benchmarks use."""

import sys
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from benchmarks.timing import time_command

BIN = Path(sys.executable).parent
DUALCLAW, DATA_PREP, BUNDLE_RUN = [BIN / "dualclaw"], [BIN / "data_prep"], [sys.executable, "-m", "monai.bundle", "run"]


def generate_samples(kind: str, output_directory: Path, shape: tuple[int, ...], cases: int = 1, seed: int = 99) -> Path:
    """The image directory of new samples. A subprocess writes them, to keep this process's memory low."""
    statement = f"write_sample({kind!r}, {str(output_directory)!r}, cases={cases}, seed={seed}, shape={shape})"
    time_command([sys.executable, "-c", f"from data_prep.samples import write_sample; {statement}"])
    return output_directory / "images"


def ensure_sample_model(kind: str, work_directory: Path, minutes: float = 3) -> Path:
    """The default model for a built-in sample, trained now unless ``work_directory`` contains it."""
    model = work_directory / f"{kind}-model"
    if not (model / "model.json").exists():
        time_command([*DATA_PREP, "sample", kind, "--out", work_directory / kind])
        time_command(
            [*DUALCLAW, "train", work_directory / kind / "cases.csv", "--model", model, f"--max-minutes={minutes}"]
        )
    return model


def compute_file_dice(first: Path, second: Path) -> float:
    """The Dice of two mask files with the same axis order."""
    from pipeline.metrics.overlap import compute_mean_dice  # Deferred: SciPy would add to each run's peak memory.

    arrays = (Image.open(path) if path.suffix == ".png" else nibabel.load(path).dataobj for path in (first, second))
    return compute_mean_dice(*(np.asarray(array) > 0 for array in arrays))
