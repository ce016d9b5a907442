from contextlib import nullcontext

import numpy as np
import pytest

from data_prep.annotations.classes import LabelClass
from data_prep.annotations.label_checks import check_stripes
from data_prep.errors import InputError
from data_prep.scan import Scan


@pytest.mark.parametrize("has_solid_lesion", [False, True])
@pytest.mark.parametrize(
    ("width", "indices", "is_striped"),
    [
        (6, [2, 5, 8], True),
        (6, [2, 3, 6, 9, 10, 13, 16, 17], True),
        (20, [2, 10, 18], True),
        (8, [2, 10, 18, 26, 34], True),
        (4, [3, 9, 17], False),
        (4, [2, 10, 18], False),
        (6, [2, 3, 6, 9, 10], False),
        (16, [2, 3, 6, 7, 10, 11], False),
    ],
)
def test_stripes_are_detected_per_lesion(width, indices, is_striped, has_solid_lesion):
    mask = np.zeros((40, 40, 40), np.uint8)
    mask[2 : 2 + width, 2 : 2 + width, indices] = 1
    mask[30:36, 30:36] = has_solid_lesion
    scan = Scan(array=mask, affine=np.diag([1.0, 1, 3, 1]), modality="ct")
    with pytest.raises(InputError, match="40 along array axis 2") if is_striped else nullcontext():
        check_stripes(mask, [LabelClass(1)], scan, "mask.nii")
