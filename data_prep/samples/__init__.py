"""The built-in synthetic samples, generated from a seed and saved in the formats of raw user data."""

from pathlib import Path
from typing import Literal

from data_prep.errors import InputError
from data_prep.utils.storage import read_json, write_csv, write_json

DEFAULT_CASES = 20
_PARAMETERS_FILE = ".dualclaw-sample.json"


def write_sample(
    kind: Literal["ct", "vessels"],
    out: Path,
    *,
    cases: int | None = None,
    seed: int = 0,
    shape: tuple[int, ...] | None = None,
) -> Path:
    """Write pelvic CT phantoms as DICOM, or eye-like photos as PNG, with their masks.

    A case depends only on the seed, its number and the shape. A directory that already holds this sample is unchanged.

    Args:
        kind: The sample to write.
        out: A new or empty directory.
        cases: The patient count. Every fifth one, counted from the last, is a test case.
        seed: Another seed gives other patients.
        shape: Columns, rows and slices of a CT (160, 160, 24), or rows and columns of a photo (256, 320).

    Returns:
        The ``cases.csv`` that lists them.
    """
    import numpy as np

    from data_prep.samples import files

    writers = {"ct": (files.write_ct, (160, 160, 24)), "vessels": (files.write_photo, (256, 320))}
    if kind not in writers:
        raise InputError(f"There is no sample called {kind!r}. Choose ct or vessels.")
    write_case, default_shape = writers[kind]
    shape, cases = shape or default_shape, DEFAULT_CASES if cases is None else cases
    if cases < 1 or seed < 0:
        raise InputError(f"A sample needs at least one case and a seed of 0 or more, not {cases} and {seed}.")
    if len(shape) != len(default_shape) or min(shape[:2]) < 32 or min(shape) < 2:
        raise InputError(f"The {kind} sample needs a shape like {default_shape}, at least 32 wide, not {shape}.")

    out = Path(out)
    table_path = out / "cases.csv"
    _acquire_directory(out, {"format_version": 1, "kind": kind, "cases": cases, "seed": seed, "shape": list(shape)})
    if not table_path.exists():
        rows = [
            write_case(out, index, shape, np.random.default_rng([seed, index]), f"_seed{seed}" if seed else "")
            | {"split": "test" if index and (cases - 1 - index) % 5 == 0 else "train"}
            for index in range(cases)
        ]
        write_csv(table_path, rows, list(rows[0]))  # Written last, as the completion marker.
    return table_path


def _acquire_directory(out: Path, parameters: dict) -> None:
    """Record the sample's ``parameters`` in ``out``, which must be empty or hold the same sample."""
    if (out / _PARAMETERS_FILE).exists() and read_json(out / _PARAMETERS_FILE) == parameters:
        return
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds other data. Name a new or empty directory for the sample.")
    write_json(out / _PARAMETERS_FILE, parameters)
