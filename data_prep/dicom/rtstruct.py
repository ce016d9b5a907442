"""RT Structure Sets, read and written. highdicom has no support for them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.dataelem import RawDataElement

from data_prep.dicom import derived, polygons, tags
from data_prep.dicom.contents import SliceGeometry, Structure
from data_prep.dicom.derived import build_item
from data_prep.dicom.headers import Header
from data_prep.dicom.references import References, get_uids
from data_prep.errors import InputError
from data_prep.utils.storage import write_atomically

if TYPE_CHECKING:
    from data_prep.dicom.series import Series

_XOR = "CLOSEDPLANAR_XOR"
_CLOSED = ("CLOSED_PLANAR", _XOR)
_DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"
# In pixels. Coordinates are written with as little as one decimal.
_ON_CENTRE_TOLERANCE = 0.1


def read_structures(header: Header, dataset: Dataset) -> list[Structure]:
    # pydicom reads a sequence that the end of the file truncates as if it were complete.
    elements = (element for element in dataset.values() if isinstance(element, RawDataElement))
    if any(len(element.value or b"") < element.length for element in elements) or "ROIContourSequence" not in dataset:
        raise EOFError
    rois, contours = dataset.StructureSetROISequence, _get_contours(dataset)
    outlines = {
        int(observation.ReferencedROINumber)
        for observation in tags.get_items(dataset, "RTROIObservationsSequence")
        if tags.get_code(observation, "RTROIInterpretedType") == "EXTERNAL"
    }
    is_unreviewed = derived.is_own_output(dataset) and tags.get_code(dataset, "ApprovalStatus") != "APPROVED"
    has_one_frame = len(get_uids(rois, "ReferencedFrameOfReferenceUID")) <= 1
    structures = []
    for roi in rois:
        number = int(roi.ROINumber)
        closed = [contour for contour in contours[number] if tags.get_code(contour, "ContourGeometricType") in _CLOSED]
        is_prediction = is_unreviewed and tags.get_code(roi, "ROIGenerationAlgorithm") == "AUTOMATIC"
        structure = Structure(
            header=header,
            number=number,
            name=tags.get_text(roi, "ROIName") or f"ROI {number}",
            references=_read_references(dataset, roi, closed, has_one_frame),
            is_annotated=bool(closed) or is_prediction,
            is_outline=number in outlines,
            is_prediction=is_prediction,
        )
        structures.append(structure)
    return structures


def _get_contours(dataset: Dataset) -> dict[int, list[Dataset]]:
    contours: dict[int, list[Dataset]] = defaultdict(list)
    for roi in dataset.ROIContourSequence:
        contours[int(roi.ReferencedROINumber)] += tags.get_items(roi, "ContourSequence")
    return contours


def _read_references(dataset: Dataset, roi: Dataset, contours: list[Dataset], has_one_frame: bool) -> References:
    frames = tags.get_items(dataset, "ReferencedFrameOfReferenceSequence")
    frame_uids = get_uids([roi], "ReferencedFrameOfReferenceUID") or get_uids([dataset, *frames], "FrameOfReferenceUID")
    own_frames = [frame for frame in frames if tags.get_code(frame, "FrameOfReferenceUID") in frame_uids]
    series = [
        series_item
        for frame in own_frames or (frames if has_one_frame else [])
        for series_item in tags.get_items(frame, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
    ]
    # Parsing the references of every contour would double the time. The first, middle and last identify the series.
    sample = (*contours[:1], *contours[len(contours) // 2 :][:1], *contours[-1:])
    images = [image for contour in sample for image in tags.get_items(contour, "ContourImageSequence")]
    if images and len(series) > 1:  # The list can name every phase; the contours name the one they were drawn on.
        series = []
    images = images or [
        image for series_item in series for image in tags.get_items(series_item, "ContourImageSequence")
    ]
    return References.from_items(images, series, min(frame_uids, default=""))


def _get_points(contour: Dataset) -> np.ndarray:
    text = tags.get_code(contour, "ContourData")
    return np.asarray_chkfinite(text.split("\\") if text else [], float).reshape(-1, 3)


def read_vertices(dataset: Dataset) -> list[np.ndarray]:
    """Return the LPS points of each closed contour."""
    contours = tags.get_items(dataset, "ROIContourSequence", "ContourSequence")
    return [_get_points(contour) for contour in contours if tags.get_code(contour, "ContourGeometricType") in _CLOSED]


def read_normal(header: Header, dataset: Dataset, structures: Sequence[Structure]) -> np.ndarray:
    """Return a vector that is perpendicular to the contours of ``structures``: that of the largest area."""
    contours = _get_contours(dataset)
    points = (_get_points(contour) for structure in structures for contour in contours[structure.number])
    areas = (np.cross(polygon, np.roll(polygon, 1, axis=0)).sum(axis=0) for polygon in points)
    return max((np.array([0, 0, 1e-6]), *areas), key=lambda area: area @ area)


def read_planes(
    dataset: Dataset, structures: Sequence[Structure], geometry: SliceGeometry
) -> Iterator[tuple[Structure, int | None, np.ndarray]]:
    """Yield the slice index and the pixels of each plane with contours. The index of a missing slice is None."""
    contours = _get_contours(dataset)
    for structure in structures:
        slice_polygons, xor = defaultdict(list), False
        for contour in contours[structure.number]:
            kind, points = tags.get_code(contour, "ContourGeometricType"), _get_points(contour)
            if kind not in _CLOSED and len(points) > 2 and not np.array_equal(points[0], points[-1]):
                raise InputError(f"{structure} has an open contour among its closed ones. Close it or delete it.")
            if len(points) < (1 if kind in _CLOSED else 4):
                continue
            xor |= kind == _XOR
            if not (indices := geometry.find_slices(structure, points)):
                yield structure, None, np.empty(0)
                continue
            polygon = geometry.project_points(points, indices[0])
            if (polygon.max(axis=0) < -0.5).any() or (polygon.min(axis=0) > geometry.shape[::-1]).any():
                raise geometry.build_outside_error(structure)
            slice_polygons[indices[0]].append(polygon)
        # Contours that were traced from a mask, as OpenCV does it, run through the centres of its border pixels.
        is_traced = all(
            np.abs(polygon - np.rint(polygon)).max() <= _ON_CENTRE_TOLERANCE
            for part in slice_polygons.values()
            for polygon in part
        )
        fill = polygons.fill_with_boundary if is_traced else polygons.fill_nested
        for index, part in slice_polygons.items():
            yield structure, index, fill(part, geometry.shape, xor=xor)


def write_rtstruct(
    path: Path,
    series: Series,
    mask: np.ndarray,
    label_names: Mapping[int, str],
    *,
    trial: bool = False,
    quality_warnings: Sequence[str] = (),
) -> None:
    """Write a mask on the grid of ``series.read()`` as contours on the series' own slices.

    The file carries the patient's identity. ``trial`` marks it as the result of a trial model,
    and ``quality_warnings`` mark it as doubtful.
    """
    planes = derived.get_source_planes(series, mask, label_names)
    dataset = derived.copy_identity(series)
    date, time = datetime.now().strftime("%Y%m%d %H%M%S").split()
    source = build_item(
        SeriesInstanceUID=derived.get_series_uid(series), ContourImageSequence=derived.build_file_references(series)
    )
    study = build_item(
        ReferencedSOPClassUID=_DETACHED_STUDY,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[source],
    )
    dataset.update(
        build_item(
            SOPClassUID=uid.RTStructureSetStorage,
            SOPInstanceUID=uid.generate_uid(prefix=None),
            SeriesInstanceUID=uid.generate_uid(prefix=None),
            Modality="RTSTRUCT",
            SeriesNumber=9002,
            InstanceNumber=1,
            SeriesDescription=derived.format_series_description(series, trial, quality_warnings),
            OperatorsName="",
            Manufacturer=derived.SOFTWARE,
            ManufacturerModelName=derived.SOFTWARE,
            SoftwareVersions=derived.get_software_version(),
            StructureSetLabel=f"{derived.SOFTWARE} TRIAL" if trial else derived.SOFTWARE,
            StructureSetDate=date,
            StructureSetTime=time,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                build_item(FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[
                build_item(
                    ROINumber=value,
                    ROIName=derived.format_long_string(name),
                    ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                    ROIGenerationAlgorithm="AUTOMATIC",
                )
                for value, name in label_names.items()
            ],
            ROIContourSequence=[_build_roi_contour(series, planes, value) for value in label_names],
            RTROIObservationsSequence=[
                build_item(
                    ObservationNumber=value, ReferencedROINumber=value, RTROIInterpretedType="", ROIInterpreter=""
                )
                for value in label_names
            ],
        )
    )
    if quality_warnings:
        dataset.StructureSetLabel = "DOUBTFUL TRIAL" if trial else "DOUBTFUL"
        dataset.StructureSetDescription = derived.format_warnings(quality_warnings)
    # With explicit VR, a contour could hold no more than 64 KB of text.
    dataset.file_meta = FileMetaDataset(build_item(TransferSyntaxUID=uid.ImplicitVRLittleEndian))
    with write_atomically(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


def _build_roi_contour(series: Series, planes: np.ndarray, value: int) -> Dataset:
    contours = []
    for image, plane in zip(series.slices, planes, strict=True):
        for polygon in polygons.trace_contours(plane == value) if plane.any() else ():
            points = image.position + (polygon * image.spacing) @ series.grid.axes[:2]
            contour = build_item(
                ContourImageSequence=[derived.build_reference(series, image)],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=[f"{number:.4f}" for number in points.ravel().tolist()],
            )
            contours.append(contour)
    roi = build_item(ReferencedROINumber=value, ROIDisplayColor=list(derived.get_label_color(value)))
    if contours:
        roi.ContourSequence = contours
    return roi
