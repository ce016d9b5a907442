"""The files of one case: its mask and its probability maps."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from data_prep.scan import Scan


def write_mask(stem: Path, mask: np.ndarray, scan: Scan, label_values: Mapping[int, int]) -> Path:
    from data_prep.annotations import mask_files

    is_multiclass = len(label_values) > 1
    remapped = {label: value for label, value in label_values.items() if label != value}
    # A 2D mask of one label is written as 0 and 255, regardless of the label's value.
    if remapped and (is_multiclass or scan.spatial_dims == 3):
        labels, mask = mask, mask.copy(order="K")
        for label, value in remapped.items():
            np.copyto(mask, value, where=labels == label)
    return mask_files.write_mask(stem, mask, scan, numbered=is_multiclass)


def write_probabilities(stem: Path, probabilities: np.ndarray, scan: Scan, values: list[int]) -> list[Path]:
    """Write one map for each label, named after its value in the mask. 255 is a probability of 1."""
    from data_prep.io.photos import write_png
    from data_prep.io.volumes import write_volume

    paths = []
    for value, probability in zip(values, probabilities, strict=True):
        if scan.spatial_dims == 2:
            paths.append(Path(f"{stem}.label{value}.png"))
            write_png(paths[-1], probability, synthetic=scan.synthetic)
        else:
            paths.append(Path(f"{stem}.label{value}.nii.gz"))
            write_volume(paths[-1], probability, scan)
    return paths
