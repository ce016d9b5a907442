"""From the network's probabilities to a mask on the source's grid."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import ImageMetaKey
from scipy import ndimage

from pipeline.geometry.components import label_components
from pipeline.geometry.grid import threshold_probabilities


class RemoveSmallComponentsd(MapTransform):
    """Clears the connected components under ``min_size`` voxels from the probabilities in ``keys``, in place.

    Their number is stored under ``removed_component_count``.
    """

    def __init__(self, keys: KeysCollection, *, threshold: float, min_size: int) -> None:
        super().__init__(keys)
        self.threshold, self.min_size = threshold, min_size

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        removed_count = 0
        for key in self.key_iterator(data) if self.min_size else ():
            foreground = (threshold_probabilities(data[key], self.threshold) > 0).byte().numpy()
            for box in ndimage.find_objects(foreground):
                components, sizes = label_components(foreground[box])
                is_small = (sizes > 0) & (sizes < self.min_size)
                data[key][(slice(None), *box)].masked_fill_(torch.from_numpy(is_small[components]), 0)
                removed_count += int(is_small.sum())
        return {**data, "removed_component_count": removed_count}


class Thresholdd(MapTransform):
    """Turns the probabilities in ``keys`` into label maps, on the network's grid."""

    def __init__(self, keys: KeysCollection, *, threshold: float) -> None:
        super().__init__(keys)
        self.threshold = threshold

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        masks = {key: threshold_probabilities(data[key], self.threshold)[None] for key in self.key_iterator(data)}
        return {**data, **masks}


class ToSourceGridd(MapTransform):
    """Turns the probabilities in ``keys`` into label maps on the source's grid, as ``SaveImaged`` takes them.

    Each is a ``MetaTensor`` with one channel and the source's affine. As in MONAI, a photo's is ``(1, columns, rows)``.
    The probabilities on the network's grid stay under ``KEY_probabilities``.
    """

    def __init__(self, keys: KeysCollection, *, threshold: float) -> None:
        super().__init__(keys)
        self.threshold = threshold

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            mask = data["grid"].restore_mask(data[key], self.threshold)
            result[f"{key}_probabilities"] = data[key]
            result[key] = MetaTensor(
                torch.from_numpy(mask.T if mask.ndim == 2 else mask)[None],
                affine=torch.from_numpy(data["scan"].affine.copy()),
                meta={ImageMetaKey.FILENAME_OR_OBJ: data.get("filename", key)},
            )
        return result


def to_mask(label_map: torch.Tensor) -> np.ndarray:
    """The result of ``ToSourceGridd``, indexed as its scan is. It shares the memory."""
    mask = label_map.as_subclass(torch.Tensor)[0].numpy()
    return mask.T if mask.ndim == 2 else mask
