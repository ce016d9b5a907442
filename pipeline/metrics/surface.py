"""Distances between two masks' surfaces, as MONAI defines them."""

import numpy as np

DISTANCES = ("hausdorff", "hausdorff95", "mean_surface_distance")
TOLERANCE = 2.0
# Spacings come from 32-bit headers, and their rounding error must not decide whether 2 mm is within 2 mm.
_ROUNDING_TOLERANCE = 1e-5


def compute_surface_scores(
    prediction: np.ndarray, reference: np.ndarray, coordinates: list[np.ndarray], *, tolerance: float, diagonal: float
) -> dict[str, float]:
    """Compare the surfaces of two boolean masks: their pixels that share a face with the background.

    Args:
        coordinates: For each axis, the coordinate of each plane.
        tolerance: The largest distance that the surface Dice counts as agreement.
        diagonal: The length of the image's diagonal, which is reported as the distance if exactly one mask is empty.
    """
    from scipy import ndimage, spatial

    if not (prediction.any() and reference.any()):
        both_empty = not (prediction.any() or reference.any())
        return dict.fromkeys(DISTANCES, 0.0 if both_empty else diagonal) | {"surface_dice": float(both_empty)}

    def extract_surface(mask: np.ndarray) -> np.ndarray:
        indices = np.nonzero(mask & ~ndimage.binary_erosion(mask))
        return np.column_stack([axis[index] for axis, index in zip(coordinates, indices, strict=True)])

    def compute_nearest_distances(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return spatial.KDTree(targets, leafsize=32, balanced_tree=False).query(points, workers=-1)[0]

    surfaces = extract_surface(prediction), extract_surface(reference)
    directed = compute_nearest_distances(*surfaces), compute_nearest_distances(*reversed(surfaces))
    all_distances = np.concatenate(directed)
    return {
        "hausdorff": float(all_distances.max()),
        "hausdorff95": max(float(np.percentile(distances, 95)) for distances in directed),
        "mean_surface_distance": float(all_distances.mean()),
        "surface_dice": float(np.mean(all_distances <= tolerance + _ROUNDING_TOLERANCE)),
    }
