"""Rasterization of anti-aliased ellipses, the only primitive of the phantoms."""

import math

import numpy as np


class Canvas:
    """An image indexed ``[row, column]``, with positions given as ``x + yj`` from its centre."""

    def __init__(self, shape: tuple[int, int], pixel_size: float, background: float = 0) -> None:
        self.pixels = np.full(shape, background, np.float32)
        self.pixel_size = pixel_size
        self.y, self.x = ((np.arange(size, dtype=np.float32) - (size - 1) / 2) * pixel_size for size in shape)

    def draw_ellipse(self, centre: complex, radii: tuple[float, float], value: float, angle: float = 0) -> None:
        """Draw an ellipse whose first axis points along ``angle``. Edge pixels are blended by their coverage."""
        if min(radii) <= 0:
            return
        cos, sin = math.cos(angle), math.sin(angle)
        columns = self._get_index_range(self.x, centre.real, math.hypot(radii[0] * cos, radii[1] * sin))
        rows = self._get_index_range(self.y, centre.imag, math.hypot(radii[0] * sin, radii[1] * cos))
        x, y = self.x[columns] - float(centre.real), self.y[rows, None] - float(centre.imag)
        radius = np.sqrt(((x * cos + y * sin) / float(radii[0])) ** 2 + ((y * cos - x * sin) / float(radii[1])) ** 2)
        coverage = ((1 - radius) * float(min(radii) / self.pixel_size) + 0.5).clip(0, 1)
        window = self.pixels[rows, columns]
        window += coverage * (float(value) - window)

    def _get_index_range(self, axis: np.ndarray, centre: float, half_extent: float) -> slice:
        start = (centre - half_extent - float(axis[0])) / self.pixel_size
        return slice(max(int(start) - 1, 0), max(int(start + 2 * half_extent / self.pixel_size) + 3, 0))


def compute_section(offset: float, half_length: float) -> float:
    """Return the relative size of an ellipsoid's cross-section, ``offset`` from its centre."""
    return math.sqrt(max(0.0, 1 - (offset / half_length) ** 2))
