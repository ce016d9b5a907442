"""An eye under a surgical microscope, with branching vessels on its sclera.

Positions are ``x + yj`` in pixels from the image centre. Lashes, iris fibres and haemorrhages are as dark or as
red as the vessels, and the illumination varies by more than a thin vessel's contrast.
"""

import cmath
import math
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from data_prep.samples.canvas import Canvas

SCLERA, SKIN = np.array([0.93, 0.86, 0.82], np.float32), np.array([0.72, 0.5, 0.42], np.float32)
BLOOD_ABSORPTION = np.array([0.25, 0.85, 0.8], np.float32)
MIN_VESSEL_RADIUS = 0.85  # In pixels: the smallest radius at which an oblique vessel's mask stays connected.


def draw_eye(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an 8-bit RGB image with these rows and columns, and the mask of its vessels."""
    uniform, size, (rows, columns) = rng.uniform, min(shape), shape
    scale = max(size / 256, 1.0)
    opening, iris, pupil, fibres, vessels, blood, lashes, glare = (Canvas((rows, columns), 1) for _ in range(8))

    def sample_position() -> complex:
        return complex(uniform(-0.45, 0.45) * columns, uniform(-0.4, 0.4) * rows)

    def get_eyelid_point(angle: float) -> complex:
        return complex(0.62 * columns * math.cos(angle), 0.47 * rows * math.sin(angle))

    opening.draw_ellipse(0, (0.62 * columns, 0.47 * rows), 1)
    centre, radius = 0.6 * sample_position(), uniform(0.15, 0.2) * size
    iris.draw_ellipse(centre, (radius, radius), 1)
    pupil.draw_ellipse(centre, (0.35 * radius, 0.35 * radius), 1)
    for angle in uniform(0, math.tau, 30):
        fibres.draw_ellipse(centre + cmath.rect(0.65 * radius, angle), (0.3 * radius, scale), uniform(0.2, 0.6), angle)

    for angle in np.arange(7) * math.tau / 7 + uniform(0, math.tau):
        start = get_eyelid_point(angle)
        heading = cmath.phase(centre - start) + uniform(-0.5, 0.5)
        for midpoint, width, direction in _generate_segments(start, heading, uniform(1.6, 3.2) * scale, 5 * scale, rng):
            vessels.draw_ellipse(midpoint, (width + 4 * scale, width), 1, direction)
            blood.draw_ellipse(midpoint, (width + 4 * scale, width), 0.16 + 0.12 * width / scale, direction)
    for _ in range(5):
        position, radii = sample_position(), (uniform(4, 10) * scale, uniform(4, 7) * scale)
        blood.draw_ellipse(position, radii, uniform(0.2, 0.5), uniform(0, 3))
    for angle in uniform(0.15, 0.85, 12) * math.pi * rng.choice([-1, 1], 12):
        radii = uniform(0.06, 0.16) * size, uniform(0.8, 1.3) * scale
        lashes.draw_ellipse(get_eyelid_point(angle), radii, 0.7, uniform(1.1, 2.0))
    for _ in range(3):
        glare.draw_ellipse(sample_position(), (uniform(3, 10) * scale, uniform(2, 5) * scale), 1, uniform(0, 3))

    def generate_noise(cell_count: int) -> np.ndarray:
        coarse = rng.standard_normal((cell_count, cell_count), np.float32)
        return ndimage.zoom(coarse, (rows / cell_count, columns / cell_count), order=2, mode="nearest")[..., None]

    def blend_colour(image: np.ndarray, opacity: np.ndarray, colour: np.ndarray | float) -> np.ndarray:
        return image + opacity[..., None] * (colour - image)

    image = SCLERA * (1 - (blood.pixels[..., None] + 0.04 * generate_noise(14) + 0.06) * BLOOD_ABSORPTION)
    image = blend_colour(image, iris.pixels, uniform(0.15, 0.5, 3).astype(np.float32) * (1 - fibres.pixels[..., None]))
    image = blend_colour(blend_colour(image, pupil.pixels, 0.04), 1 - opening.pixels, SKIN)
    image = blend_colour(image, lashes.pixels, 0.1)
    image *= (uniform(0.68, 0.9) + 0.12 * generate_noise(3)).clip(0.35, 1.1) * uniform(0.93, 1.05, 3).astype(np.float32)
    image = blend_colour(image, ndimage.gaussian_filter(glare.pixels, 1.5 * scale), 1.0)
    image = ndimage.gaussian_filter(image, uniform(0.4, 0.8) * scale, axes=(0, 1))
    image += 0.012 * rng.standard_normal(image.shape, np.float32)
    visible = (vessels.pixels > 0.5) & (opening.pixels > 0.5) & (iris.pixels < 0.5)
    return (255 * image.clip(0, 1)).round().astype(np.uint8), visible.astype(np.uint8)


def _generate_segments(
    point: complex, heading: float, radius: float, step: float, rng: np.random.Generator
) -> Iterator[tuple[complex, float, float]]:
    """Yield the midpoint, radius and heading of each segment of a vessel and, recursively, of its branches."""
    curvature = 0.0
    for _ in range(rng.integers(5, 11)):
        curvature = 0.6 * curvature + rng.normal(0, 0.13)
        heading += curvature
        yield point + cmath.rect(step / 2, heading), radius, heading
        point += cmath.rect(step, heading)
    side = rng.choice([-1, 1])
    for deflection, ratio in ((-0.25, rng.uniform(0.72, 0.88)), (0.8, rng.uniform(0.5, 0.7))):
        if radius * ratio >= MIN_VESSEL_RADIUS * step / 5:
            yield from _generate_segments(point, heading + side * deflection, radius * ratio, step, rng)
