"""The modality of a NIfTI, NRRD or MetaImage file, from its metadata, its name and its values."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from data_prep.errors import InputError
from data_prep.io.volumes import Volume, read_volume
from data_prep.scan import Modality
from data_prep.utils.filenames import get_stem
from data_prep.utils.sampling import sample_values
from data_prep.utils.storage import read_json

_VOTE_SAMPLE_SIZE = 5
# Keys of BIDS sidecars and of NRRD and MetaImage headers, in lower case. 0008,0060 is DICOM's Modality.
_MODALITY_KEY = re.compile(r"modality|(dicom.)?0008.0060")
_MODALITY_CODES: dict[str, Modality] = {"ct": "ct", "mr": "mr", "mri": "mr", "dwmri": "mr"}
_UNSUPPORTED_CODES = {"pt": "PET", "pet": "PET", "nm": "SPECT or PET", "us": "ultrasound", "rtdose": "a dose map"}
_PET_KEYS = {"tracername", "tracerradionuclide", "radiopharmaceutical", "injectedradioactivity"}
# "pt" before a number abbreviates "patient".
_PET_WORD = re.compile(r"(?<![a-z])(pet|suv(bw|lbm|r)?|fdg|psma|bq.?ml|pt$)(?![a-z])")
_MR_WORD = re.compile(r"(?<![a-z])(mri?|t[12]w?|flair|adc|dwi|dixon)(?![a-z])")


def detect_modality(path: Path, volume: Volume) -> tuple[Modality | None, str]:
    """Return the modality, or None if it could be CT or MR; and the evidence, as a clause.

    Raises:
        InputError: If the volume is neither, such as PET.
    """
    fields = _read_metadata(path, volume)
    codes = [value.removeprefix("met_mod_") for key, value in fields.items() if _MODALITY_KEY.fullmatch(key)]
    for code in codes:
        if code in _MODALITY_CODES:
            return _MODALITY_CODES[code], "its header or JSON sidecar declares it"
        if code in _UNSUPPORTED_CODES:
            raise _build_error(path, _UNSUPPORTED_CODES[code], f"its header or JSON sidecar declares {code.upper()}")
    modality = infer_modality_from_values(volume.array)
    # The CT of a PET/CT study often has "pet" in its name.
    if modality == "ct":
        return modality, "its values lie in the Hounsfield range"
    if evidence := _find_pet_metadata(path, fields) or _find_pet_values(volume):
        raise _build_error(path, "PET", evidence)
    return modality, "its values are not Hounsfield units"


def _build_error(path: Path, modality_name: str, evidence: str) -> InputError:
    return InputError(
        f"{path} appears to be {modality_name}, not CT or MR: {evidence}. Remove it from the source, "
        "or state its modality with --modality if that is wrong."
    )


def _read_metadata(path: Path, volume: Volume) -> dict[str, str]:
    """Return the fields of the JSON sidecar of the same name, if there is one, and of the header; all in lower case."""
    fields = dict(volume.metadata)
    with suppress(OSError, ValueError, TypeError):  # Any other JSON file is no sidecar.
        fields |= read_json(path.with_name(f"{get_stem(path)}.json"))
    return {str(key).lower(): str(value).strip().lower() for key, value in fields.items()}


def _find_pet_metadata(path: Path, fields: dict[str, str]) -> str | None:
    if keys := _PET_KEYS & fields.keys():
        return f"its JSON sidecar has the field {min(keys)}"
    for text in (fields.get("units", ""), fields.get("intent_name", ""), fields.get("descrip", "")):
        if re.search(r"bq.?(ml|cc)|\bsuv", text):
            return "its header or JSON sidecar gives its unit as SUV or Bq/mL"
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", get_stem(path)).lower()
    if not _MR_WORD.search(name) and (_PET_WORD.search(name) or _PET_WORD.fullmatch(path.parent.name.lower())):
        return "its file name or directory name indicates it"
    return None


def _find_pet_values(volume: Volume) -> str | None:
    """PET is not negative, has a resolution of several millimetres, and has small foci far above the body's level."""
    values = sample_values(volume.array).astype(np.float32)
    body = values[values > max(0.0, float(values.mean()) / 2)]
    if not body.size:
        return None
    median, peak = np.percentile(body, [50, 99.9])
    if np.percentile(values, 1) < -0.05 * peak:
        return None
    is_suv = 0.2 < median < 10 and peak > 2 and bool((body % 1).any())
    spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
    # Anatomical MR peaks at up to 4 times its median. Angiography exceeds that, but has a fine resolution.
    ratio, is_coarse = peak / median, spacing.min() >= 1.9 or not volume.has_spacing
    has_foci = ratio > 5 and (is_suv or is_coarse)
    is_candidate = has_foci or ((ratio > 4 or is_suv) and _has_pet_resolution(volume.array, spacing))
    if is_candidate and not _has_mr_detail(volume.array, float(median), float(peak)):
        return f"its values have a median of {median:.3g} and foci of {peak:.3g}, as tracer uptake in SUV or Bq/mL has"
    return None


def _has_mr_detail(array: np.ndarray, median: float, peak: float) -> bool:
    """Whether the air holds white noise, or the foci have edges one voxel wide, along every axis.

    PET has neither, since its point spread function is wider than a voxel. ``median`` and ``peak`` are the body's.
    """
    has_white_noise = has_sharp_edges = True
    for axis in range(3):
        lines = _sample_lines(array, axis)
        steps = np.diff(lines, axis=0)
        is_air = lines < 0.3 * median
        reversals = (steps[1:] * steps[:-1])[is_air[2:] & is_air[1:-1] & is_air[:-2]]
        # Two in three samples of white noise are local extrema. Ties of integers count for neither side.
        count = np.count_nonzero(reversals)
        has_white_noise &= bool(count > max(500, 0.5 * reversals.size) and np.sum(reversals < 0) > 0.63 * count)
        edges = np.abs(steps[np.diff(lines > (median + peak) / 2, axis=0)])
        has_sharp_edges &= bool(edges.size >= 10 and np.median(edges) > 0.75 * (peak - median))
    return has_white_noise or has_sharp_edges


def _sample_lines(array: np.ndarray, axis: int) -> np.ndarray:
    """Return up to 32 by 32 lines of voxels along ``axis``, which becomes the first axis."""
    lines = np.moveaxis(array, axis, 0)
    return lines[:, :: 1 + lines.shape[1] // 32, :: 1 + lines.shape[2] // 32].astype(np.float32)


def _has_pet_resolution(array: np.ndarray, spacing: np.ndarray) -> bool:
    """Whether the voxels are 2.5 mm or larger, or were resampled from such voxels."""
    if spacing.min() >= 2.5:
        return True
    axis = int(spacing.argmin())
    lines = _sample_lines(array, axis)
    coarse = lines[:: max(1, round(1.5 / spacing[axis]))]
    if len(coarse) < 8:
        return False
    # Nearest-neighbour resampling repeats values.
    is_body = lines[1:] > lines.mean()
    if np.count_nonzero((lines[1:] == lines[:-1]) & is_body) > 0.5 * np.count_nonzero(is_body):
        return True
    # At twice the lag, second differences grow fourfold in an interpolated image, and under twofold in one with detail.
    short_lag, long_lag = (np.abs(np.diff(coarse[::lag], 2, axis=0)).mean() for lag in (1, 2))
    return bool(long_lag > 2.5 * short_lag)


def infer_modality_from_values(array: np.ndarray) -> Modality | None:
    """Return ``"ct"`` if the values are in the Hounsfield range, None if they are ambiguous, and else ``"mr"``."""
    values = sample_values(array)
    values = values[np.isfinite(values)]
    body = values[(values > -300) & (np.abs(values) > 0.5)]
    if array.dtype.kind == "u":
        return "mr"
    if np.count_nonzero(values < -700) > 0.01 * values.size:  # Air.
        return "ct" if not body.size or np.median(body) < 1000 else "mr"
    # A tight crop may hold no air. It is then mostly soft tissue, and fat is the only tissue far below zero.
    if not body.size or np.mean(body < 300) < 0.6 or body.max() < 20:
        return "mr"
    if np.mean(body < -30) > 0.01:
        return "ct"
    return None if np.percentile(body, 90) < 300 and np.median(body) < 150 else "mr"


class ModalityResolver:
    """Resolves an ambiguous modality by a majority vote of the batch's volumes, which are read only on demand."""

    def __init__(self, paths: Sequence[Path] = (), expected_modality: str | None = None) -> None:
        self.paths = paths
        self.expected_modality = expected_modality

    @cached_property
    def modality(self) -> Modality:
        if self.expected_modality in ("ct", "mr"):
            return "ct" if self.expected_modality == "ct" else "mr"
        votes = []
        for path in self.paths[:: max(1, len(self.paths) // _VOTE_SAMPLE_SIZE)]:
            with suppress(InputError):  # The error is reported when that volume's case is read.
                volume = read_volume(path)
                votes.append(volume.modality or detect_modality(path, volume)[0])
        return "ct" if votes.count("ct") > votes.count("mr") else "mr"
