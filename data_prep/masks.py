"""Reading a mask onto its image's grid, and finding the masks in a directory."""

from pathlib import Path

import numpy as np

from data_prep.annotations.mask_files import read_mask_file
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.filenames import get_stem, is_raster_image, is_volume


def read_mask(path: Path, like: Scan) -> np.ndarray:
    """Read the mask in ``path`` onto the grid of ``like``. 0/255 and one colour become 0/1; labels are unchanged."""
    return read_mask_file(Path(path), like).to_labels()


def find_masks(path: Path) -> dict[str, Path]:
    """Return the masks in a file, directory tree, output directory or prepared data set, by case name."""
    from data_prep.dataset import is_dataset
    from data_prep.discovery.files import walk_directory
    from data_prep.discovery.naming import make_unique_names

    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file():
        files, path = [path], path.parent
    else:
        path = path / "labels" if is_dataset(path) else path / "masks" if (path / "masks").is_dir() else path
        files = walk_directory(path, []) if path.is_dir() else []
    files = [file for file in files if is_volume(file) or is_raster_image(file) or _is_annotation(file)]
    if not files:
        raise InputError(f"{path} contains no masks. Expected NIfTI, NRRD, MHA, SEG, RTSTRUCT or images such as PNG.")
    names = make_unique_names([(get_stem(file), file.relative_to(path)) for file in files])
    return dict(zip(names, files, strict=True))


def _is_annotation(path: Path) -> bool:
    if path.suffix.lower() in (".csv", ".json", ".txt", ".md", ".html", ".raw", ".zraw"):
        return False
    from data_prep.annotations.dicom_files import is_annotation_file

    return is_annotation_file(path)
