"""DICOM Segmentations, read and written."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import iter_pixels
from pydicom.valuerep import format_number_as_ds

from data_prep.dicom import derived, tags
from data_prep.dicom.contents import SliceGeometry, Structure
from data_prep.dicom.grid import ROUNDING_MM, compute_depths, get_slice_axes
from data_prep.dicom.headers import Header, Slice, read_layout, read_slices
from data_prep.dicom.pixels import DEFLATED_FRAMES, inflate_frame
from data_prep.dicom.references import References
from data_prep.dicom.stacks import SAME_DEPTH_MM
from data_prep.utils.storage import write_atomically

if TYPE_CHECKING:
    from data_prep.dicom.series import Series

_SOURCES = ("PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence")


def read_structures(header: Header, dataset: Dataset) -> list[Structure]:
    series = tags.get_items(dataset, "ReferencedSeriesSequence")
    all_images = tags.get_items(dataset, "ReferencedSeriesSequence", "ReferencedInstanceSequence")
    frame_images: dict[int | None, list[Dataset]] = defaultdict(list)
    for group in tags.get_items(dataset, _SOURCES[0]):
        frame_images[_get_segment_number(dataset, group)] += tags.get_items(group, *_SOURCES[1:])
    names = {
        segment.SegmentNumber: tags.get_text(segment, "SegmentLabel") or f"Segment {segment.SegmentNumber}"
        for segment in dataset.SegmentSequence
    }
    background = tags.get_uint16(dataset, "PixelPaddingValue") if dataset.get("SegmentationType") == "LABELMAP" else -1
    if background is None:
        background = next((number for number, name in names.items() if name.casefold() == "background"), 0)
    structures = []
    for segment in dataset.SegmentSequence:
        if (number := segment.SegmentNumber) == background:
            continue
        images = frame_images[number] or frame_images[None]
        references = References.from_items(
            images or all_images, [] if images and len(series) > 1 else series, header.frame_of_reference
        )
        is_prediction = derived.is_own_output(dataset) and tags.get_code(segment, "SegmentAlgorithmType") == "AUTOMATIC"
        structures.append(
            Structure(
                header=header, number=number, name=names[number], references=references, is_prediction=is_prediction
            )
        )
    return structures


def _get_segment_number(dataset: Dataset, group: Dataset) -> int | None:
    """Return the segment of the frame with the functional groups ``group``: None in a label map."""
    for parent in (group, *tags.get_items(dataset, "SharedFunctionalGroupsSequence")):
        for identification in tags.get_items(parent, "SegmentIdentificationSequence"):
            return tags.get_uint16(identification, "ReferencedSegmentNumber")
    return None


def read_frames(header: Header, dataset: Dataset) -> list[Slice]:
    return read_slices(dataset, header, read_layout(dataset, offset=0, length=0))


def read_normal(header: Header, dataset: Dataset, structures: Sequence[Structure]) -> np.ndarray:
    return get_slice_axes(read_frames(header, dataset)[0])[2]


def get_frame_corners(frame: Slice, *, inset: int = 0) -> np.ndarray:
    """Return the LPS positions of the pixel (0, 0), and of the pixels at the column and row count minus ``inset``."""
    size = np.array([frame.pixels.columns, frame.pixels.rows]) - inset
    return frame.position + (np.array([[0, 0], [1, 0], [0, 1]]) * size * frame.spacing) @ get_slice_axes(frame)[:2]


def _get_declared_step(dataset: Dataset) -> float:
    groups = [*tags.get_items(dataset, "SharedFunctionalGroupsSequence"), *tags.get_items(dataset, _SOURCES[0])[:1]]
    measures = (*(item for group in groups for item in tags.get_items(group, "PixelMeasuresSequence")), dataset)[0]
    return abs(tags.get_optional_number(measures, "SpacingBetweenSlices") or 0)


def has_uneven_source(dataset: Dataset) -> bool:
    """Whether dualclaw wrote the file for uneven slices, where a missing slice looks like an omitted empty frame."""
    return derived.is_own_output(dataset) and not _get_declared_step(dataset)


def get_frame_step(dataset: Dataset, frames: Sequence[Slice]) -> float:
    """Return the distance between frames where no empty one is omitted, or 0 if the file does not determine it."""
    thickness, gaps = frames[0].thickness, np.diff(np.sort(compute_depths(frames)))
    declared = _get_declared_step(dataset) or thickness
    if not (gaps := gaps[gaps > SAME_DEPTH_MM]).size:
        return declared
    smallest = float(gaps.min())
    if thickness and abs(smallest - thickness) <= SAME_DEPTH_MM:
        return thickness
    # Frames that overlap, or are thinner than their spacing, leave gaps that are no multiple of their thickness.
    is_multiple = declared and abs(smallest - declared * max(1, round(smallest / declared))) <= ROUNDING_MM
    return declared if is_multiple else smallest


def read_planes(
    dataset: Dataset, structures: Sequence[Structure], geometry: SliceGeometry
) -> Iterator[tuple[Structure, int | None, np.ndarray]]:
    """Yield the slice index and the pixels of each frame with content. The index of a missing slice is None.

    Frames are placed by their own geometry: highdicom's reader needs references that anonymisers empty, or evenly
    spaced frames.
    """
    frames = read_frames(structures[0].header, dataset)
    step, declared_step, threshold = get_frame_step(dataset, frames), _get_declared_step(dataset), 0
    if dataset.SegmentationType == "FRACTIONAL" and any(stored.max() > 1 for stored in _decode_frames(dataset)):
        threshold = dataset.MaximumFractionalValue / 2
    groups = dataset.PerFrameFunctionalGroupsSequence
    for frame, group, stored in zip(frames, groups, _decode_frames(dataset), strict=True):
        number = _get_segment_number(dataset, group)
        for structure in structures:
            if dataset.SegmentationType == "LABELMAP":
                if not (plane := stored == structure.number).any():
                    continue
            elif number is None:
                raise ValueError("SegmentIdentificationSequence is missing.")
            elif number == structure.number and stored.any():
                plane = stored > threshold
            else:
                continue
            corners = get_frame_corners(frame)
            indices = geometry.find_slices(structure, corners, min(frame.thickness or declared_step, step))
            if not indices:
                yield structure, None, plane
            for index in indices:
                yield structure, index, _resample_frame(structure, plane, corners, geometry, index)


def _decode_frames(dataset: Dataset) -> Iterator[np.ndarray]:
    pixels = read_layout(dataset, offset=0, length=0)
    shape, size = (pixels.rows, pixels.columns), pixels.rows * pixels.columns
    if pixels.syntax == DEFLATED_FRAMES:
        for data in generate_frames(dataset.PixelData, number_of_frames=pixels.frames):
            packed = np.frombuffer(inflate_frame(data, math.ceil(size * pixels.bits_allocated / 8)), np.uint8)
            if pixels.bits_allocated == 1:
                yield np.unpackbits(packed, bitorder="little")[:size].reshape(shape)
            else:
                yield packed.view(f"<u{pixels.bits_allocated // 8}").reshape(shape)
    elif pixels.bits_allocated != 1 or dataset["PixelData"].is_undefined_length:
        yield from iter_pixels(dataset)
    else:
        # One-bit frames follow each other without padding, and pydicom fails on one that starts inside a byte.
        packed = np.frombuffer(dataset.PixelData, np.uint8)
        for start in range(0, pixels.frames * size, size):
            bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
            yield bits[start % 8 :][:size].reshape(shape)


def _resample_frame(
    structure: Structure, plane: np.ndarray, corners: np.ndarray, geometry: SliceGeometry, index: int
) -> np.ndarray:
    """Frames may be cropped, flipped, transposed or of another pixel size than the slice ``index`` they lie in."""
    size, corners = np.array(plane.shape[::-1]), geometry.project_points(corners, index)
    if plane.shape == geometry.shape and np.abs(corners - [[0, 0], [size[0], 0], [0, size[1]]]).max() < 0.25:
        return plane
    origin, steps = corners[0], (corners[1:] - corners[0]) / size[:, None]
    points = origin + np.argwhere(plane)[:, ::-1] @ steps
    if len(points) and not ((points > -1) & (points < geometry.shape[::-1])).all(axis=1).any():
        raise geometry.build_outside_error(structure)
    centres = np.moveaxis(np.indices(geometry.shape)[::-1], 0, -1)
    nearest = np.floor((centres - origin) @ np.linalg.inv(steps) + 0.5).astype(int)
    inside = ((nearest >= 0) & (nearest < size)).all(axis=-1)
    inside[inside] = plane[nearest[inside, 1], nearest[inside, 0]]
    return inside


def write_seg(
    path: Path,
    series: Series,
    mask: np.ndarray,
    label_names: Mapping[int, str],
    *,
    trial: bool = False,
    quality_warnings: Sequence[str] = (),
) -> None:
    """Write a mask on the grid of ``series.read()`` as a binary SEG on the series' own slices.

    Segments are numbered 1, 2, ... in the order of their values. The file carries the patient's identity. ``trial``
    marks it as the result of a trial model, and ``quality_warnings`` mark it as doubtful.
    """
    import highdicom as hd

    planes = derived.get_source_planes(series, mask, label_names)
    values = sorted(label_names)
    if values != list(range(1, len(values) + 1)):
        planes = np.searchsorted([0, *values], planes)
    identity = derived.copy_identity(series)
    # A model has label names but no anatomical codes, so the code is the most general one.
    tissue = hd.sr.CodedConcept("85756007", "SCT", "Tissue")
    algorithm = hd.AlgorithmIdentificationSequence(
        name=derived.SOFTWARE,
        family=hd.sr.CodedConcept("123110", "DCM", "Artificial Intelligence"),
        version=derived.get_software_version(),
    )
    segmentation = hd.seg.Segmentation(
        source_images=[_build_source_image(series, identity, index) for index in range(len(series.slices))],
        pixel_array=planes.astype(np.uint8, copy=False),
        segmentation_type="BINARY",
        segment_descriptions=[
            hd.seg.SegmentDescription(
                segment_number=number,
                segment_label=derived.format_long_string(label_names[value]),
                segmented_property_category=tissue,
                segmented_property_type=tissue,
                algorithm_type="AUTOMATIC",
                algorithm_identification=algorithm,
                display_color=hd.color.CIELabColor.from_rgb(*derived.get_label_color(value)),
            )
            for number, value in enumerate(values, start=1)
        ],
        series_instance_uid=uid.generate_uid(prefix=None),
        series_number=9001,
        sop_instance_uid=uid.generate_uid(prefix=None),
        instance_number=1,
        manufacturer=derived.SOFTWARE,
        manufacturer_model_name=derived.SOFTWARE,
        software_versions=derived.get_software_version(),
        device_serial_number="none",
        series_description=derived.format_series_description(series, trial, quality_warnings),
        content_label="DOUBTFUL" if quality_warnings else "TRIAL" if trial else "AUTOMATIC",
        omit_empty_frames=bool(planes.any()),
    )
    segmentation.update(identity)
    if np.array_equal(series.grid.corners[:, 2], np.arange(len(series.slices))):  # highdicom omits it for a tilt.
        measures = segmentation.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        measures.SpacingBetweenSlices = format_number_as_ds(series.spacing[2])
    segmentation.update(derived.get_lossy_compression(series))
    if quality_warnings:
        text = derived.format_warnings(quality_warnings)
        segmentation.ContentDescription, segmentation.ImageComments = derived.format_long_string(text), text
        for segment in segmentation.SegmentSequence:
            segment.SegmentDescription = text
    _set_source_references(segmentation, series)
    with write_atomically(path) as temporary_path:
        segmentation.save_as(temporary_path)


def _build_source_image(series: Series, identity: Dataset, index: int) -> Dataset:
    """Return a single-frame header that represents the slice ``index``, under a UID that ends in ``index``.

    highdicom takes no incomplete header, no part of a multi-frame file, and no more than one such file.
    """
    image, first = series.slices[index], series.slices[0]
    dataset = derived.build_item(
        # The real ones are set afterwards: highdicom would reject a date or a sex that is irregular.
        **dict.fromkeys(("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "AccessionNumber"), ""),
        **dict.fromkeys(("StudyID", "StudyDate", "StudyTime"), ""),
        StudyInstanceUID=identity.StudyInstanceUID,
        FrameOfReferenceUID=identity.FrameOfReferenceUID,
        SeriesInstanceUID=derived.get_series_uid(series),
        SOPClassUID=uid.CTImageStorage,
        SOPInstanceUID=f"2.25.{index}",
        Rows=image.pixels.rows,
        Columns=image.pixels.columns,
        ImagePositionPatient=list(map(format_number_as_ds, image.position)),
        ImageOrientationPatient=list(map(format_number_as_ds, _get_orientation(series))),
        PixelSpacing=list(map(format_number_as_ds, first.spacing[::-1])),
        SliceThickness=format_number_as_ds(first.thickness or series.spacing[2]),
    )
    dataset.file_meta = FileMetaDataset(derived.build_item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    return dataset


def _get_orientation(series: Series) -> list[float]:
    """Return the source's direction cosines, unless they were rounded so far that they are no longer unit vectors."""
    tagged, exact = series.slices[0].orientation, series.grid.axes[:2].ravel()
    return list(tagged) if np.allclose(tagged, exact, rtol=0, atol=2e-6) else exact.tolist()


def _set_source_references(segmentation: Dataset, series: Series) -> None:
    # The frames of different segments on one slice share an item.
    for item in {id(item): item for item in tags.get_items(segmentation, *_SOURCES)}.values():
        item.update(
            derived.build_reference(series, series.slices[int(item.ReferencedSOPInstanceUID.rpartition(".")[2])])
        )
    segmentation.SourceImageSequence = derived.build_file_references(series)
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = derived.build_file_references(series)
