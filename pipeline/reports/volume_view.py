"""Slices of a volume in the radiological display convention."""

from collections.abc import Mapping
from itertools import zip_longest

import numpy as np

from data_prep.options import WINDOWS
from data_prep.scan import Scan
from data_prep.utils.sampling import sample_values
from pipeline.measure.lesions import Lesion, Lesions, measure_lesions
from pipeline.reports.figures import SLICE_ERROR_LEGEND, Figure, build_legend, draw_region, draw_slice
from pipeline.reports.views import View

MAX_SLICES = 64
MAX_CLOSE_UPS = 8
# By normal axis: the plane's name, and the anatomical directions of its top, right, bottom and left edges.
_PLANES = (("Axial", "ALPR"), ("Coronal", "SLIR"), ("Sagittal", "SPIA"))
_UNORIENTED_PLANES = (("Slice", ""), ("Along a row", ""), ("Along a column", ""))
_MIN_CLOSE_UP_SIDE = 120.0


def build_volume_view(
    scan: Scan,
    mask: np.ndarray,
    lesions: Lesions,
    label_names: Mapping[int, str],
    reference: np.ndarray | None = None,
    region: np.ndarray | None = None,
) -> View:
    """Draw axial slices for the slider, and three orthogonal planes through each of the largest lesions."""
    renderer = _SliceRenderer(scan, mask, reference, lesions, region)
    remark = renderer.window_remark
    largest = enumerate(lesions.largest[:MAX_CLOSE_UPS], 1)
    close_ups = [(f"Lesion {rank}: {label_names[lesion.label]}", lesion) for rank, lesion in largest]
    foreground_slices = lesions.slices
    if reference is not None:
        reference_lesions = measure_lesions(reference, scan)
        foreground_slices = np.union1d(foreground_slices, reference_lesions.slices)
        prediction = lesions.axes.transpose(mask)
        missed = [lesion for lesion in reference_lesions.largest if prediction[lesion.interior_voxel] != lesion.label]
        title = "Reference lesion, missed at its centre"
        close_ups = [(title, lesion) for lesion in missed[: MAX_CLOSE_UPS // 2]] + close_ups
    widest_slices = [lesion.interior_voxel[0] for _, lesion in close_ups]
    indices = _choose_slices(widest_slices, foreground_slices, len(renderer.image))[:MAX_SLICES]
    if lesions.count > MAX_CLOSE_UPS:
        remark += f" Close-ups show the {MAX_CLOSE_UPS} largest of {lesions.count} lesions."
    return View(
        slices=[renderer.draw_plane(0, index) for index in indices],
        panels=[{"title": title, "pictures": renderer.draw_close_ups(lesion)} for title, lesion in close_ups],
        legend=build_legend(
            label_names, None if reference is None else SLICE_ERROR_LEGEND, has_region=region is not None
        ),
        remark=remark,
    )


def draw_representative_slice(scan: Scan, mask: np.ndarray, reference: np.ndarray) -> Figure:
    """Draw the widest slice of the largest lesion in ``reference`` or, if that is empty, in ``mask``."""
    lesions = measure_lesions(reference if reference.any() else mask, scan)
    renderer = _SliceRenderer(scan, mask, reference, lesions, region=None)
    return renderer.draw_plane(0, lesions.largest[0].interior_voxel[0] if lesions.largest else len(renderer.image) // 2)


class _SliceRenderer:
    def __init__(
        self, scan: Scan, mask: np.ndarray, reference: np.ndarray | None, lesions: Lesions, region: np.ndarray | None
    ) -> None:
        self.axes = lesions.axes
        self.window, self.window_remark = _select_window(scan, lesions)
        self.image = self.axes.transpose(scan.array)
        self.masks = [self.axes.transpose(array) for array in (mask, reference) if array is not None]
        self.region = None if region is None else self.axes.transpose(region)
        self.directions, self.spacing = self.axes.display_directions, self.axes.spacing

    def draw_plane(self, axis: int, index: int, box: tuple[slice, ...] = (slice(None),) * 3) -> Figure:
        plane_axes = [other for other in range(3) if other != axis]
        crop: tuple[slice | int, ...] = (*box[:axis], index, *box[axis + 1 :])
        flip = tuple(slice(None, None, self.directions[other]) for other in plane_axes)
        name, letters = (_PLANES if self.axes.has_patient_space else _UNORIENTED_PLANES)[axis]
        figure = draw_slice(
            *(array[crop][flip] for array in (self.image, *self.masks)),
            window=self.window,
            spacing=self.spacing[plane_axes].tolist(),
            caption=f"{name} {index + 1} of {self.image.shape[axis]}",
        )
        if self.region is not None:
            draw_region(figure, self.region[crop][flip])
        figure["letters"], figure["position"] = letters, index
        return figure

    def draw_close_ups(self, lesion: Lesion) -> list[Figure]:
        side = max(_MIN_CLOSE_UP_SIDE, 1.6 * max(lesion.longest.length, lesion.craniocaudal))
        shape = np.array(self.image.shape)
        size = np.minimum(np.ceil(side / self.spacing).astype(int), shape)
        low = np.clip(np.rint(lesion.centre - size / 2).astype(int), 0, shape - size)
        box = tuple(map(slice, low, low + size, strict=True))
        figures = [self.draw_plane(axis, lesion.interior_voxel[axis], box) for axis in range(3)]
        ends = np.stack([lesion.longest.ends, lesion.perpendicular.ends]) + 0.5 - low[1:]
        ends = np.where(np.array(self.directions[1:]) > 0, ends, size[1:] - ends)
        figures[0]["paths"].append(("diameter", "".join(f"M{a[1]} {a[0]}L{b[1]} {b[0]}" for a, b in ends)))
        return figures


def _choose_slices(widest_slices: list[int], foreground_slices: np.ndarray, slice_count: int) -> list[int]:
    """Slice indices in descending priority, so that every prefix is a representative selection."""
    adjacent = np.intersect1d(np.concatenate([foreground_slices - 1, foreground_slices + 1]), np.arange(slice_count))
    nearby = _sort_by_bisection(np.union1d(foreground_slices, adjacent))
    # Every fourth index samples the whole scan, to give anatomical context.
    groups = zip_longest(nearby[::3], nearby[1::3], nearby[2::3], _sort_by_bisection(np.arange(slice_count)))
    return list(dict.fromkeys(widest_slices + [index for group in groups for index in group if index is not None]))


def _sort_by_bisection(values: np.ndarray) -> list[int]:
    """The middle value, then the quarters, the eighths and so on."""
    fractions = [int(f"{n:012b}"[::-1], 2) / 4096 for n in range(1, min(2 * len(values) + 1, 4 * MAX_SLICES))]
    return list(dict.fromkeys(int(values[int(fraction * len(values))]) for fraction in fractions))


def _select_window(scan: Scan, lesions: Lesions) -> tuple[tuple[float, float], str]:
    if scan.modality == "ct":
        density = lesions.largest[0].hu["median"] if lesions.largest else 0
        name = "lung" if density < -200 else "bone" if density > 300 else "soft-tissue"
        level, width = WINDOWS[name]
        return (level - width / 2, level + width / 2), f"Window: {name}, level {level:g} HU, width {width:g} HU."
    low, high = np.percentile(sample_values(scan.array), [0.5, 99.5]).tolist()
    return (low, high if high > low else low + 1), ""
