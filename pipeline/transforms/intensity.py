"""From a scan's intensities to the network's input range."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, NormalizeIntensity, ScaleIntensityRange, Transform

from pipeline.geometry.grid import resize_planes


class NormalizeChanneld(MapTransform):
    """Applies one ``Channel`` of a plan to each of ``keys``. Training and inference share it, so they cannot differ.

    Args:
        window: The lowest and highest HU, which ``ScaleIntensityRange`` maps to -2 and 2. If None,
            ``NormalizeIntensity`` standardises each colour component.
        flatten_shading: Whether ``FlattenShading`` follows.
    """

    def __init__(self, keys: KeysCollection, *, window: Sequence[float] | None, flatten_shading: bool = False) -> None:
        super().__init__(keys)
        self.window, self.flatten_shading = window, flatten_shading
        self.steps: list[Callable[..., Any]] = [
            ScaleIntensityRange(window[0], window[1], b_min=-2.0, b_max=2.0, clip=True, dtype=np.float16)
            if window
            else NormalizeIntensity(channel_wise=True),
            *[FlattenShading()] * flatten_shading,
        ]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            for step in self.steps:
                result[key] = step(result[key])
        return result


class FlattenShading(Transform):
    """Computes ``gain * (image - strength * shading)`` for a standardised image.

    In a photo, low-frequency illumination dwarfs the vessels, and a network spends many steps on learning to ignore it.

    Args:
        cell_size: The shading is the image downsampled by this factor, and upsampled again.
    """

    def __init__(self, *, cell_size: int = 16, strength: float = 0.9, gain: float = 4.0) -> None:
        self.cell_size, self.strength, self.gain = cell_size, strength, gain

    def __call__(self, image: MetaTensor) -> MetaTensor:
        planes = image.as_tensor().flatten(0, 1)
        size = planes.shape[1:]
        shading = resize_planes(resize_planes(planes, [max(1, side // self.cell_size) for side in size]), size)
        flattened = planes.sub(shading, alpha=self.strength).mul_(self.gain)
        return MetaTensor(flattened.view(image.shape), meta=dict(image.meta))
