import numpy as np

from data_prep.scan import Scan

ROWS, COLUMNS = np.indices((300, 400))
RADIUS = np.hypot(ROWS - 149.5, COLUMNS - 199.5)
NO_VESSELS = np.zeros(RADIUS.shape, bool)


def make_photo(brightness, dtype=np.uint8):
    array = (np.asarray(brightness)[..., None] * [1, 0.6, 0.3]).astype(dtype)
    return Scan(array=array, affine=np.eye(4), modality="photo")
