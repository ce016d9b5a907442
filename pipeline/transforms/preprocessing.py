"""From a source to the network's grid."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import ImageMetaKey

from data_prep.case import Case
from data_prep.errors import InputError
from data_prep.masks import read_mask
from data_prep.scan import Scan
from pipeline.geometry.grid import Grid
from pipeline.reader import ScanReader
from pipeline.runtime.options import parse_option

AIR_HU = -1024
_MODALITY_NAMES = {"ct": "CT", "mr": "MR", "slices": "a stack of windowed images", "photo": "a photo"}


class LoadScand(MapTransform):
    """Reads each of ``keys``, a path, ``Case`` or ``Scan``, as a ``Scan``. Unlike ``LoadImaged``, it has no fallback.

    The scan is also stored under ``scan``, where later transforms find the source's grid.

    Args:
        keys: The image.
        modality: Scans of any other modality are rejected.
        label_key: A mask to read onto the scan's grid, if the item has one.
        samples_only: The model has seen only the built-in samples, so other scans are rejected.
        trial: Accept other scans all the same.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        modality: str,
        label_key: str = "label",
        samples_only: bool = False,
        trial: Any = False,
    ) -> None:
        super().__init__(keys)
        self.reader, self.modality, self.label_key = ScanReader(), modality, label_key
        self.rejects_real_scans = samples_only and not parse_option("trial", trial)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            result[key] = self._validate_scan(self.reader.read(data[key], modality=data.get("modality")))
            result.setdefault("filename", _get_filename(data[key]))
        result["scan"] = result[self.keys[0]]
        if isinstance(data.get(self.label_key), str | Path):
            result[self.label_key] = read_mask(Path(data[self.label_key]), result["scan"])
        return result

    def _validate_scan(self, scan: Scan) -> Scan:
        if scan.modality != self.modality:
            is_ambiguous = {scan.modality, self.modality} == {"ct", "mr"}
            actual, expected = _MODALITY_NAMES[scan.modality], _MODALITY_NAMES[self.modality]
            raise InputError(
                f"This is {actual}, but the model takes {expected}. Name a model for it."
                + (" If a NIfTI file's intensities were misjudged, state its kind with --modality." * is_ambiguous)
            )
        if self.rejects_real_scans and not scan.synthetic:
            raise InputError(
                "The model has seen only the built-in samples, so its masks of real scans mean nothing. Train one with "
                "`dualclaw train DATASET --model MODEL`, or add `--trial true` to try the workflow all the same."
            )
        return scan


def _get_filename(source: Any) -> str:
    """What ``SaveImaged`` names its output after."""
    return source.name if isinstance(source, Case) else "image" if isinstance(source, Scan) else str(source)


class ToNetworkGridd(MapTransform):
    """``Orientationd`` and ``Spacingd`` in one pass, without a float copy of the source.

    Each of ``keys`` becomes a ``MetaTensor`` of ``(channels, slices, rows, columns)``. The ``Grid`` is stored under
    ``grid``, for ``ToSourceGridd``.

    Args:
        keys: Scans on one grid.
        axes: Where the slice, row and column axes point, such as ``SPL``.
        spacing: The step along those axes.
        label_key: A mask to resample too, if the item has one.
        label_count: The number of labels in that mask.
        scale: The factor by which a source without millimetres is enlarged.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        axes: str,
        spacing: Sequence[float],
        label_key: str = "label",
        label_count: int = 1,
        scale: float = 1.0,
    ) -> None:
        super().__init__(keys)
        self.axes, self.spacing, self.label_key, self.label_count = axes, list(spacing), label_key, label_count
        self.scale = parse_option("scale", scale)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        grid = Grid(data[self.keys[0]], self.axes, self.spacing, self.scale)
        result = {**data, "grid": grid}
        for key in self.key_iterator(data):
            meta = {ImageMetaKey.FILENAME_OR_OBJ: data.get("filename", key)}
            affine = torch.from_numpy(grid.compute_affine(data[key].affine))
            result[key] = MetaTensor(_resample_scan(data[key], grid), affine=affine, meta=meta)
        if self.label_key in data:
            result[self.label_key] = grid.resample_mask(data[self.label_key], self.label_count)[None]
        return result


def _resample_scan(scan: Scan, grid: Grid) -> torch.Tensor:
    if scan.modality == "ct":  # float16 holds HU well enough, and halves the memory of a long scan.
        return grid.resample(scan.array, floor=AIR_HU, dtype=torch.float16)[None]
    image = torch.stack([grid.resample(channel, dtype=torch.float32) for channel in scan.channels])
    if not image.sum().isfinite():
        raise InputError("The image holds values that are not numbers (NaN or infinity). Replace them.")
    return image
