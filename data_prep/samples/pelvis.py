"""A contrast-enhanced pelvis, with tumours in the rectal wall.

Positions are ``x + yj`` in millimetres, towards the patient's left and back, and ``z`` runs towards the head.
Bowel loops, vessels, marrow and the gland in front of the rectum are as bright as the tumours, so only shape and
position distinguish a tumour from them.
"""

import cmath
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from data_prep.samples.canvas import Canvas, compute_section

FIELD_OF_VIEW = 352.0
LENGTH = 120.0
MIN_SLICE_GAP = 1.25
AIR, GAS, FAT, URINE, WALL, MUSCLE, CORTEX = -1000, -900, -95, 10, 40, 55, 750


@dataclass(frozen=True)
class Tumour:
    z: float
    half_length: float
    direction: float
    depth: float
    width: float
    value: float


@dataclass(frozen=True)
class Loop:
    """A segment of small bowel, which crosses the slices obliquely."""

    centre: complex
    z: float
    slant: complex
    half_length: float
    radii: tuple[float, float]
    wall: float
    content: float


def compute_spacing(shape: tuple[int, ...]) -> tuple[float, float]:
    """Return the pixel size and the slice gap, in millimetres, of a phantom with these columns, rows and slices."""
    return round(FIELD_OF_VIEW / min(shape[:2]), 4), round(max(LENGTH / shape[2], MIN_SLICE_GAP), 4)


class Pelvis:
    """One random patient."""

    def __init__(self, rng: np.random.Generator, tumour_count: int) -> None:
        self.rng = rng
        uniform = rng.uniform
        self.centre = complex(uniform(-8, 8), uniform(-16, 10))
        self.body = uniform(148, 166), uniform(104, 120)
        self.rectum_centre = self.centre + complex(uniform(-9, 9), uniform(40, 48))
        self.rectum_radius = uniform(13, 17)
        self.phase = uniform(0, math.tau)
        self.rectum_content = float(rng.choice([GAS, -250, -30]))
        self.bladder = uniform(26, 40)
        self.gland, self.blood, self.marrow = uniform(60, 100), uniform(105, 160), uniform(110, 220)
        self.noise = uniform(11, 17)
        self.loops = [
            Loop(
                centre=self.centre + complex(side * uniform(38, 72), uniform(-62, -12)),
                z=uniform(-10, 1) + uniform(0, 70),
                slant=complex(uniform(-0.4, 0.4), uniform(-0.3, 0.3)),
                half_length=uniform(18, 36),
                radii=(uniform(11, 19), uniform(9, 12)),
                wall=uniform(75, 115),
                content=float(rng.choice([GAS, 15, 15, 70])),
            )
            for side in (-1, 1) * 4
        ]
        # Two tumours lie far enough apart never to touch.
        levels = [uniform(-30, 30)] if tumour_count == 1 else [uniform(-36, -28), uniform(28, 36)][:tumour_count]
        self.tumours = [
            Tumour(
                z=z,
                half_length=uniform(17, 27) if tumour_count == 1 else uniform(14, 19),
                direction=uniform(0, math.tau),
                depth=uniform(10, 14),
                width=uniform(16, 23),
                value=uniform(88, 115),
            )
            for z in levels
        ]

    def generate_slices(self, shape: tuple[int, ...]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each slice in HU and its mask, both ``[row, column]``, from inferior to superior."""
        columns, rows, slice_count = shape
        pixel_size, gap = compute_spacing(shape)
        for index in range(slice_count):
            z = (index - (slice_count - 1) / 2) * gap
            image, mask = Canvas((rows, columns), pixel_size, AIR), Canvas((rows, columns), pixel_size)
            self._draw_body(image, z)
            self._draw_organs(image, z)
            self._draw_rectum(image, mask, z)
            blurred = ndimage.gaussian_filter(image.pixels, 0.5)
            blurred += self.noise * self.rng.standard_normal(blurred.shape, np.float32)
            yield blurred.round().clip(min=-1024).astype(np.int16), (mask.pixels > 0.5).astype(np.uint8)

    def _draw_body(self, image: Canvas, z: float) -> None:
        """Draw the table, fat, muscles and bones."""
        body_centre, (half_width, half_depth) = self.centre, self.body
        rise = math.tanh(z / 60)
        image.draw_ellipse(body_centre + (half_depth + 12) * 1j, (150, 4), 250)
        image.draw_ellipse(body_centre, (half_width, half_depth), 20)
        image.draw_ellipse(body_centre, (half_width - 2, half_depth - 2), FAT)
        image.draw_ellipse(body_centre - 8j, (half_width - 26, half_depth - 24), MUSCLE)
        for side in (-1, 1):
            image.draw_ellipse(body_centre + complex(side * 70, 56), (56, 30), MUSCLE, -side * 0.5)
        image.draw_ellipse(body_centre - 20j, (80 + 12 * rise, half_depth - 46), FAT)
        image.draw_ellipse(body_centre + 38j, (50, 48), FAT)
        bones = [(body_centre + complex(0, 90 - 3 * rise), (20 + 12 * rise, 9 + 3 * rise), 0.0)]
        for side in (-1, 1):
            hip, wing, pubis = compute_section(z + 38, 30), compute_section(z - 70, 85), compute_section(z + 55, 22)
            bones += [
                (body_centre + complex(side * 98, 2), (24 * hip, 24 * hip), 0.0),
                (body_centre + complex(side * (84 + 8 * rise), 26), (48 * wing, 11 * wing), -side * 1.0),
                (body_centre + complex(side * 24, -70), (22 * pubis, 8 * pubis), side * 0.4),
            ]
        for centre, (major, minor), angle in bones:
            image.draw_ellipse(centre, (major, minor), CORTEX, angle)
            image.draw_ellipse(centre, (major - 2.5, minor - 2.5), self.marrow, angle)

    def _draw_organs(self, image: Canvas, z: float) -> None:
        for loop in self.loops:
            size = math.sqrt(compute_section(z - loop.z, loop.half_length))
            centre, angle = loop.centre + loop.slant * (z - loop.z), cmath.phase(loop.slant)
            major, minor = (radius * size for radius in loop.radii)
            image.draw_ellipse(centre, (major, minor), loop.wall, angle)
            image.draw_ellipse(centre, (major - 5, minor - 5), loop.content, angle)
        bladder, gland = self.bladder * compute_section(z + 5, 40), 19 * compute_section(z + 38, 26)
        image.draw_ellipse(self.centre - 30j, (bladder, 0.8 * bladder), WALL)
        image.draw_ellipse(self.centre - 30j, (bladder - 3, 0.8 * bladder - 3), URINE)
        image.draw_ellipse(self.centre - 6j, (1.2 * gland, gland), self.gland)
        for side in (-1, 1):
            vessel_centre = self.centre + complex(side * 62, -22 + 26 * math.tanh(z / 60))
            image.draw_ellipse(vessel_centre, (4.5, 4.5), self.blood)
            image.draw_ellipse(vessel_centre + complex(-side * 6, 9), (6.5, 5.5), 0.7 * self.blood)
            rectal_vessel = self.rectum_centre + cmath.rect(34, z / 70 + side + self.phase)
            image.draw_ellipse(rectal_vessel, (2.5, 2.5), 0.7 * self.blood)

    def _draw_rectum(self, image: Canvas, mask: Canvas, z: float) -> None:
        centre = self.rectum_centre + complex(7 * math.sin(z / 28 + self.phase), 4 * math.cos(z / 40 + self.phase))
        radius = self.rectum_radius * (1 + 0.15 * math.sin(z / 13 + 2 * self.phase))
        lumen, lumen_radius = centre, radius - 4.5
        image.draw_ellipse(centre, (radius, radius), WALL)
        for tumour in self.tumours:
            size = compute_section(z - tumour.z, tumour.half_length)
            if size < 0.35:  # A smaller cross-section is below the noise level.
                continue
            for angle_offset, lobe_scale in ((-0.75, 0.65), (0.0, 1.0), (0.75, 0.65)):  # Lobes along the wall.
                angle = tumour.direction + angle_offset * size
                lobe = centre + cmath.rect(radius - 1, angle)
                radii = tumour.depth * size * lobe_scale, 0.8 * tumour.width * size * lobe_scale
                image.draw_ellipse(lobe, radii, tumour.value, angle)
                mask.draw_ellipse(lobe, radii, 1, angle)
            lumen = centre - cmath.rect(0.4 * lumen_radius * size, tumour.direction)
            lumen_radius *= 1 - 0.4 * size
        image.draw_ellipse(lumen, (lumen_radius, lumen_radius), self.rectum_content)
        mask.draw_ellipse(lumen, (lumen_radius, lumen_radius), 0)
