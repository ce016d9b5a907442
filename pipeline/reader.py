"""``data_prep``'s readers as a MONAI ``ImageReader``, so conversion, training and inference see the same voxels."""

from pathlib import Path
from typing import Any

import numpy as np
from monai.data import ImageReader
from monai.utils import MetaKeys, SpaceKeys, ensure_tuple

from data_prep.case import Case
from data_prep.images import read_scan
from data_prep.scan import Scan


class ScanReader(ImageReader):
    """Reads a DICOM series, a NIfTI, NRRD or MHA volume, or a photo.

    Example:
        >>> LoadImage(ScanReader(), ensure_channel_first=True)("patient/ct")  # doctest: +SKIP
    """

    def verify_suffix(self, filename: Any) -> bool:
        return True  # Files are identified by their content.

    def read(self, data: Any, **kwargs: Any) -> Scan:
        """Read a path or a ``Case``. A ``Scan`` is passed through."""
        if isinstance(data, Scan):
            return data
        if isinstance(data, Case):
            return data.read()
        (path,) = ensure_tuple(data)
        return read_scan(Path(path), **kwargs)

    def get_data(self, img: Scan) -> tuple[np.ndarray, dict[Any, Any]]:
        return img.array, {
            MetaKeys.AFFINE: img.affine.copy(),
            MetaKeys.ORIGINAL_AFFINE: img.affine.copy(),
            MetaKeys.SPACE: SpaceKeys.RAS,
            MetaKeys.SPATIAL_SHAPE: np.array(img.shape),
            MetaKeys.ORIGINAL_CHANNEL_DIM: -1 if img.spatial_dims == 2 else float("nan"),
        }
