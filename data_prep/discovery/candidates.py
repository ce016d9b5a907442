"""Case candidates: images whose label, patient and name are not yet resolved."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Literal

from data_prep.annotations.mask import Mask
from data_prep.annotations.mask_files import read_mask_file
from data_prep.discovery.files import FileIndex
from data_prep.options import Options
from data_prep.scan import Scan
from data_prep.utils.filenames import get_stem, is_raster_image, is_volume

if TYPE_CHECKING:
    from data_prep.dicom.labels import LabelObject
    from data_prep.dicom.series import Series

PREDICTION_REASON = "dualclaw's uncorrected prediction; to use it as a label, name it with --labels or in a cases.csv"
CONTOUR_REASON = "a drawing of contours; if it is a filled mask, name it with --labels or --label-suffix"


@dataclass(frozen=True)
class LabelSource:
    """The files of a label and their reader. ``settings`` are the options that affect the mask."""

    files: Sequence[Path]
    read: Callable[[Scan], Mask]
    settings: object = None

    @classmethod
    def from_file(cls, path: Path, options: Options | None = None) -> LabelSource:
        structures = (options and options.parse_aliases()) or None
        return cls([path], partial(read_mask_file, path, structures=structures), structures)


@dataclass(eq=False)
class CaseCandidate:
    """A file, a DICOM series or a stack of slice images.

    Attributes:
        relative_path: Its path relative to the source. For a series or a stack, that of its directory.
        annotations: The RTSTRUCT and SEG files that reference it.
        series_keys: A series' number, UID and description, which ``--series`` is matched against.
        rejection: The reason for rejecting it; empty if it is usable.
        is_known_image: Whether a table or its format declares it an image, so that it cannot be a mask.
        has_channel_number: Whether its name ends in an nnU-Net channel number such as ``_0000``.
    """

    kind: Literal["volume", "photo", "series", "slices"]
    files: Sequence[Path]
    relative_path: PurePath
    series: Series | None = None
    patient: str = ""
    label: LabelSource | None = None
    annotations: list[LabelObject] = field(default_factory=list)
    split: str | None = None
    modality: str | None = None
    series_keys: tuple[str, str, str] | None = None
    rejection: str = ""
    is_known_image: bool = False
    has_channel_number: bool = False

    @classmethod
    def from_file(cls, path: Path, index: FileIndex) -> CaseCandidate:
        kind: Literal["volume", "photo"] = "volume" if is_volume(path) else "photo"
        return cls(kind, [path], index.relative_paths[path], has_channel_number=path in index.channels)

    @property
    def is_file(self) -> bool:
        return self.kind in ("volume", "photo")

    @property
    def has_label(self) -> bool:
        return bool(self.label or self.annotations)

    @property
    def path(self) -> Path:
        return self.files[0] if self.is_file or len(set(self.files)) == 1 else self.files[0].parent

    @property
    def stem(self) -> str:
        """The file stem or directory name, without nnU-Net's channel number."""
        name = get_stem(self.relative_path) if self.is_file else self.relative_path.name
        return name.rpartition("_")[0] if self.has_channel_number else name


@dataclass
class ClassifiedFiles:
    """Files grouped by kind. Each of ``non_dicom_files`` is a volume or a 2D image, and may be a scan or a mask."""

    series: list[CaseCandidate] = field(default_factory=list)
    photos: list[CaseCandidate] = field(default_factory=list)
    annotations: list[LabelObject] = field(default_factory=list)
    non_dicom_files: list[Path] = field(default_factory=list)


# Skipping these avoids importing pydicom for a directory of photos with a README.
_IGNORED_SUFFIXES = (".csv", ".tsv", ".json", ".txt", ".md", ".html", ".htm", ".pdf", ".xlsx", ".xml", ".raw", ".zraw")


def classify_files(files: Sequence[Path], index: FileIndex) -> ClassifiedFiles:
    contents = ClassifiedFiles(non_dicom_files=[path for path in files if is_volume(path) or is_raster_image(path)])
    other_files = set(files).difference(contents.non_dicom_files)
    dicom_candidates = [path for path in other_files if not path.name.lower().endswith(_IGNORED_SUFFIXES)]
    if not dicom_candidates:
        return contents
    from data_prep.dicom.series import group

    dicom = group(dicom_candidates)
    for series in (*dicom.series, *dicom.skipped_series):
        directory = index.relative_paths[series.files[0]].parent
        case = CaseCandidate("series", series.files, directory, series, series.patient_id)
        case.series_keys = str(series.number), series.uid, series.description
        contents.series.append(case)
    for path, reason in dicom.refused:
        headers = dicom.refused_headers.get(path, [])
        series_files = [path, *(header.path for header in headers)]
        case = CaseCandidate("series", series_files, index.relative_paths[path].parent, rejection=reason)
        for header in headers[:1]:
            case.patient = header.patient_id
            case.series_keys = str(header.number), header.series_uid, header.description
        contents.series.append(case)
    for header in dicom.photos:
        case = CaseCandidate("photo", [header.path], index.relative_paths[header.path], patient=header.patient_id)
        contents.photos.append(replace(case, is_known_image=True))
    contents.annotations = dicom.label_objects
    for path, reason in (*dicom.left_out, *((path, "not an image in a supported format") for path in dicom.other)):
        index.skip_file(path, reason)
    return contents


def filter_series(cases: list[CaseCandidate], options: Options, index: FileIndex) -> list[CaseCandidate]:
    """Keep the series that ``--series`` and ``--modality`` select."""
    query = str(options.series or "").strip().casefold()
    is_text = not re.fullmatch(r"[\d.]+", query)

    def is_selected(case: CaseCandidate) -> bool:
        if not query or case.is_file or (case.rejection and not case.series_keys):
            return True  # A corrupt file with no header may belong to the selected series.
        number, uid, description = case.series_keys or ("", "", "")
        return query in (number, uid) or (is_text and query in f"{description}\n{case.relative_path.name}".casefold())

    # A text selects a skipped series, such as a projection, only if it selects no other.
    regular_series = (case for case in cases if case.series and not case.series.skip_reason)
    selects_skipped = query and not any(map(is_selected, regular_series))
    selected = []
    for case in cases:
        series = case.series
        if not is_selected(case):
            subject = f"series {case.series_keys[0]}" if case.series_keys else "a stack of slice images"
            if case.series_keys and not options.pseudonymise:  # The description may contain a patient's name.
                subject += f" ({case.series_keys[2]})"
            index.skip_file(case.path, f"{subject} does not match --series")
            index.excluded.append(case)
        elif series and options.modality not in (None, series.modality):
            index.skip_file(case.path, f"{series.modality.upper()} does not match --modality")
            index.excluded.append(case)
        elif series and series.skip_reason and is_text and not selects_skipped:
            remedy = f"to use it anyway, give --series {series.number or series.uid}"
            index.skip_file(case.path, f"{series.skip_reason}; {remedy}")
        else:
            selected.append(case)
    return selected
