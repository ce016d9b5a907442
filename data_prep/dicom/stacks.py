"""Splitting of the slices under one series UID into stacks: parallel slices of one size, with one at each depth."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.dicom.grid import MAX_GAP_RATIO, ROUNDING_MM, compute_depths, is_evenly_spaced
from data_prep.dicom.headers import Slice
from data_prep.dicom.pixels import has_same_pixels
from data_prep.errors import InputError

SAME_DEPTH_MM = 0.01
_COSINE_TOLERANCE = 1e-3
_SPACING_TOLERANCE = 1e-3

Stack = list[Slice]
SkippedFiles = list[tuple[Path, str]]


def partition_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def split_by_geometry(slices: Stack) -> list[Stack]:
    """Separate slices that differ in size, pixel spacing or orientation by more than rounding."""
    stacks: list[Stack] = []
    for part in partition_by(slices, attrgetter("pixels.rows", "pixels.columns", "spacing", "orientation")):
        match = next((stack for stack in stacks if _has_same_geometry(stack[0], part[0])), None)
        if match is None:
            stacks.append(part)
        else:
            match.extend(part)
    return stacks


def _has_same_geometry(first: Slice, second: Slice) -> bool:
    return (
        (first.pixels.rows, first.pixels.columns) == (second.pixels.rows, second.pixels.columns)
        and all(abs(a / b - 1) <= _SPACING_TOLERANCE for a, b in zip(first.spacing, second.spacing, strict=True))
        and all(abs(a - b) <= _COSINE_TOLERANCE for a, b in zip(first.orientation, second.orientation, strict=True))
    )


def split_by_phase(slices: Stack, skipped: SkippedFiles) -> list[Stack]:
    """Separate phases of the same anatomy, drop duplicate slices, and sort each stack by depth.

    Raises:
        InputError: If different images have the same depth and no tag assigns them to phases.
    """
    depth_groups = _group_by_depth(slices)
    if len(depth_groups) == 1 and not all(has_same_pixels(slices[0], image) for image in slices[1:]):
        skipped.extend((image.path, "one of several images at one position, as in bolus tracking") for image in slices)
        return []
    repeats = [(depth_group[0], image) for depth_group in depth_groups for image in depth_group[1:]]
    is_even = not repeats and is_evenly_spaced(compute_depths(slices))
    first_at_each_depth = [depth_group[0] for depth_group in depth_groups]
    # MR acquires odd and even slices separately. In CT, interleaved acquisitions are two phases.
    if len(slices) == 1 or (is_even and slices[0].header.modality == "MR"):
        return [first_at_each_depth]

    def split_parts(parts: list[Stack]) -> list[Stack]:
        return [stack for part in parts for stack in split_by_phase(part, skipped)]

    for parts in _split_by_tags(slices):
        # An even stack is one phase, regardless of its tags, unless it is two that interleave exactly.
        is_interleaved = len(parts) == 2 and abs(len(parts[0]) - len(parts[1])) <= 1
        if (is_interleaved or not is_even) and _are_phases(parts) and (repeats or _are_even(parts)):
            return split_parts(parts)
    if is_even:
        return [first_at_each_depth]

    if not repeats or not all(has_same_pixels(*pair) for pair in repeats):
        if len(directories := split_by_directory(slices)) > 1:
            return split_parts(directories)
        for parts in _split_by_order(slices, depth_groups):
            if _are_phases(parts) and (repeats or _are_even(parts)):
                return split_parts(parts)

    copies = {image: kept for depth_group in depth_groups for kept, image in _find_duplicates(depth_group)}
    if copies:
        skipped.extend((image.path, f"the same slice as {kept.path.name}") for image, kept in copies.items())
        return split_by_phase([image for image in slices if image not in copies], skipped)
    for kept, image in repeats:
        # Consecutive slabs of a step-and-shoot scan can share their border slice.
        if kept.phase == image.phase or len(repeats) > len(depth_groups) / 4:
            raise InputError(
                f"{kept.path} and {image.path.name} are different images at the same position, and their tags do not "
                "distinguish the phases. Put each phase into a separate directory."
            )
    skipped.extend((image.path, f"overlaps {kept.path.name}, of another acquisition") for kept, image in repeats)
    return [first_at_each_depth]


def split_by_directory(slices: Stack) -> list[Stack]:
    """Separate directories that each hold a complete stack: anonymisers can give every phase the same UIDs.

    Directories are not separated if an export has distributed one stack among them, interleaved or in ranges.
    """
    directories = partition_by(slices, lambda image: image.path.parent)
    if len(directories) == 1 or is_evenly_spaced(depths := compute_depths(slices)):
        return [slices]
    if len(np.unique(depths.round(2))) < len(depths) and _are_phases(directories):
        return directories
    depth_ranges = sorted((np.unique(compute_depths(directory, slices[0])) for directory in directories), key=min)
    if min(map(len, depth_ranges)) < 3:
        return [slices]
    gaps = [np.diff(depth_range) for depth_range in depth_ranges]
    is_regular = all(np.isclose(steps, np.median(steps), atol=ROUNDING_MM).mean() > 0.6 for steps in gaps)
    max_gap = MAX_GAP_RATIO * max(map(np.median, gaps))
    is_contiguous = all(SAME_DEPTH_MM < after[0] - before[-1] <= max_gap for before, after in pairwise(depth_ranges))
    return directories if is_regular and not is_contiguous else [slices]


def _group_by_depth(slices: Stack) -> list[Stack]:
    """Return the slices at each depth, in ascending order. A copy has the longer name, so it follows its original."""
    depths = compute_depths(slices)
    order = np.argsort(depths, kind="stable")
    boundaries = [0, *(np.flatnonzero(np.diff(depths[order]) > SAME_DEPTH_MM) + 1), len(slices)]
    depth_groups = [[slices[index] for index in order[start:end]] for start, end in pairwise(boundaries)]
    for depth_group in depth_groups:
        if len(depth_group) > 1:
            depth_group.sort(key=lambda image: (len(str(image.path)), image.path, image.frame))
    return depth_groups


def _find_duplicates(depth_group: Stack) -> Iterator[tuple[Slice, Slice]]:
    distinct: Stack = []
    for image in depth_group:
        if original := next((kept for kept in distinct if has_same_pixels(kept, image)), None):
            yield original, image
        else:
            distinct.append(image)


def _are_phases(parts: list[Stack]) -> bool:
    """Whether each part covers mostly the same depth range as the longest, unlike the slabs of a single phase."""
    if len(parts) < 2 or min(map(len, parts)) < 2:
        return False
    spans = [(depths.min(), depths.max()) for depths in (compute_depths(part, parts[0][0]) for part in parts)]
    start, end = max(spans, key=lambda span: span[1] - span[0])
    return all(min(high, end) - max(low, start) >= max((high - low) / 3, SAME_DEPTH_MM) for low, high in spans)


def _are_even(parts: list[Stack]) -> bool:
    return all(len(part) > 2 and is_evenly_spaced(compute_depths(part)) for part in parts)


def _are_monotonic(parts: list[Stack]) -> bool:
    """Whether each part, in its given order, moves in one direction."""
    return all((steps > 0).all() or (steps < 0).all() for steps in (np.diff(compute_depths(part)) for part in parts))


def _split_by_tags(slices: Stack) -> Iterator[list[Stack]]:
    for values in zip(*(image.phase for image in slices), strict=True):
        if len(set(values)) > 1:
            yield partition_by(slices, dict(zip(slices, values, strict=True)).__getitem__)


def _split_by_order(slices: Stack, depth_groups: list[Stack]) -> Iterator[list[Stack]]:
    """Yield candidate splits by numbering or by time alone. Each part is monotonic, unlike with shuffled numbers."""
    keys: list[Callable[[Slice], Any]] = [lambda image: image.order, lambda image: image.time or None]
    for key in keys:
        values = [key(image) for image in slices]
        if None in values or len(set(values)) < len(values):
            continue
        ordered = sorted(slices, key=key)
        # Sequential phases: split where the table stops or reverses.
        runs, direction = [[ordered[0]]], 0.0
        for image, step in zip(ordered[1:], np.diff(compute_depths(ordered)), strict=True):
            if abs(step) <= SAME_DEPTH_MM or step * direction < 0:
                runs.append([])
                step = 0.0
            runs[-1].append(image)
            direction = step
        # Shuffled numbers give many short runs, which may overlap too.
        if len(runs) <= max(2, *map(len, depth_groups)) and min(map(len, runs)) > 2:
            yield runs
        # Every phase at one position, then the next position.
        if len({len(depth_group) for depth_group in depth_groups}) == 1:
            ranks = zip(*(sorted(depth_group, key=key) for depth_group in depth_groups), strict=True)
            phases = [sorted(rank, key=key) for rank in ranks]
            if _are_monotonic(phases):
                yield phases
