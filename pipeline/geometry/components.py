"""Connected components of dense masks. ``runs`` serves large sparse ones, which it never expands."""

import numpy as np


def label_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Label the components, diagonal neighbours included, and count their voxels. Background is 0, with size 0."""
    from scipy import ndimage

    components, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return components, np.bincount(components[components > 0], minlength=count + 1)
