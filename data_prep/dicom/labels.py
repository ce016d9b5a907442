"""RTSTRUCT and SEG files, and the selection of their structures by name and by series."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import TYPE_CHECKING

from pydicom import Dataset, dcmread

from data_prep.dicom import rtstruct, seg
from data_prep.dicom.contents import Structure
from data_prep.dicom.headers import EXPORT_AGAIN, Header
from data_prep.dicom.references import Match
from data_prep.errors import InputError
from data_prep.utils.filenames import format_list

if TYPE_CHECKING:
    from data_prep.dicom.series import Series

READERS = {"rtstruct": rtstruct, "seg": seg}
Aliases = Mapping[str, Sequence[str]]


class LabelObject:
    """An RTSTRUCT or a SEG.

    Attributes:
        kind: ``"rtstruct"`` or ``"seg"``.
        structures: All its ROIs or segments.
        names: The names of the annotated ones: ROIs without closed contours are not listed.
        outlines: Those of them that the file marks as the outline of the body.
        is_prediction: Whether it holds uncorrected output of dualclaw, which is ground truth only on request.
    """

    def __init__(self, header: Header) -> None:
        self.header = header
        self.path = header.path
        self.kind = header.kind
        self.patient_id = header.patient_id
        with open_annotation(header) as dataset:
            self.structures: list[Structure] = READERS[self.kind].read_structures(header, dataset)
        self.names = list(dict.fromkeys(structure.name for structure in self.structures if structure.is_annotated))
        self.outlines = [
            structure.name for structure in self.structures if structure.is_outline and structure.is_annotated
        ]
        self.is_prediction = any(structure.is_prediction for structure in self.structures)
        self._references = {structure.references for structure in self.structures}

    def __repr__(self) -> str:
        return f"LabelObject({self.kind}, {self.path})"

    def references_series(self, series: Series) -> bool:
        """Whether any of its structures may have been drawn on ``series``."""
        return any(references.match_series(self.header, series) > Match.SIBLING for references in self._references)

    def shares_frame_of_reference(self, series: Series) -> bool:
        """Whether any of its structures has coordinates that are valid in ``series``."""
        return any(references.match_series(self.header, series) for references in self._references)

    def match_structures(self, series: Series) -> dict[Structure, Match]:
        """Return the structures that belong to ``series``. Those of a sibling series count only if no other does."""
        matches = {structure: structure.references.match_series(self.header, series) for structure in self.structures}
        minimum = Match.PATIENT if max(matches.values(), default=Match.NONE) > Match.SIBLING else Match.SIBLING
        return {structure: match for structure, match in matches.items() if match >= minimum}


@contextmanager
def open_annotation(header: Header, *, with_pixels: bool = False) -> Iterator[Dataset]:
    """Parse the file. Any error that its content causes in the block becomes an InputError."""
    try:
        # In a file, pydicom makes a system call for every element, and an RTSTRUCT has thousands.
        source = BytesIO(header.path.read_bytes()) if header.kind == "rtstruct" else header.path
        yield dcmread(source, force=True, stop_before_pixels=not with_pixels)
    except InputError, MemoryError:
        raise
    except Exception:  # pydicom raises a dozen types on corrupt files, and quotes their content.
        raise InputError(f"{header.path} is a corrupt {header.kind.upper()} file. {EXPORT_AGAIN}.") from None


def filter_by_name(structures: Sequence[Structure], names: Sequence[str]) -> list[Structure]:
    """Return the annotated structures that have one of ``names``, in any letter case."""
    accepted = {name.strip().casefold() for name in names}
    return [structure for structure in structures if structure.is_annotated and structure.name.casefold() in accepted]


def select_structures(
    structures: Sequence[Structure], aliases: Aliases, *, allow_missing: bool = False
) -> dict[str, list[Structure]]:
    """Return the structures of each label, from the ``structures`` of one series.

    Raises:
        InputError: If a label has no annotated structure, unless ``allow_missing``.
    """
    selection = {label: filter_by_name(structures, [label, *names]) for label, names in aliases.items()}
    missing = [name for label, names in aliases.items() if not selection[label] for name in (label, *names)]
    if missing and not allow_missing:
        empty = [structure.name for structure in structures if structure.name.casefold() in map(str.casefold, missing)]
        cause = (
            f"no closed contour in {format_list(empty)}"
            if empty
            else f"no structure named {format_list([*dict.fromkeys(missing)], 40)}"
        )
        annotated = list(dict.fromkeys(structure.name for structure in structures if structure.is_annotated))
        raise InputError(
            f"{structures[0].header.path} has {cause} on this series, and a structure that was not drawn is not "
            f"background. It has: {format_list(annotated, 40) or 'none'}. "
            "Name one with --structure NAME, or add its spelling with --structure NAME=ALIAS."
        )
    return selection
