"""Reading a prediction and its reference onto one grid."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from isal import isal_zlib

from data_prep.annotations.classes import LabelClass, build_classes, renumber_labels
from data_prep.annotations.mask import Mask, Structures
from data_prep.annotations.mask_files import read_mask_file, read_mask_with_grid
from data_prep.case import Case
from data_prep.dataset import is_dataset
from data_prep.discovery.sources import find_cases
from data_prep.discovery.table import read_table
from data_prep.errors import InputError
from data_prep.masks import find_masks
from data_prep.options import Options
from data_prep.scan import Scan
from pipeline.inference.class_matching import ValueClasses, get_value_classes, read_declared_classes, select_classes
from pipeline.metrics.pairing import complete_splits, select_by_suffix
from pipeline.outputs.mask_cases import find_annotated_series, is_dicom_mask

if TYPE_CHECKING:
    from data_prep.dicom.series import Series


@dataclass(frozen=True)
class Reference:
    """A reference mask: a standalone ``file``, the label of a ``case``, or a case that was rejected for ``error``."""

    name: str
    patient: str
    file: Path
    split: str | None = None
    image: Path | None = None
    case: Case | None = None
    error: str | None = None


@dataclass(frozen=True)
class CompressedMask:
    """A mask that is held in memory until the classes of all masks are known."""

    data: bytes
    classes: dict[int, LabelClass]

    def decompress_labels(self, labels: Mapping[LabelClass, int]) -> np.ndarray:
        """The array with each class's label. Values that ``classes`` lacks become background."""
        array, values = pickle.loads(isal_zlib.decompress(self.data))
        label_map = {value: labels[label_class] for value, label_class in self.classes.items()}
        return renumber_labels(array, dict.fromkeys(values, 0) | label_map)


@dataclass
class MaskPair:
    """The parts of a case that could be read. ``error`` is the first failure."""

    grid: Scan | None = None
    prediction: CompressedMask | None = None
    reference: CompressedMask | None = None
    error: str | None = None


@dataclass
class PairReader:
    """Reads the masks of ``dualclaw score``. Create it with ``from_sources``.

    Attributes:
        predicted_classes, reference_classes: The classes that each source declares, even if no mask has them.
        references: All masks and rejected cases in the reference source.
        errors: Errors in the reference source that belong to no case.
    """

    structures: Structures
    predicted_classes: ValueClasses
    reference_classes: ValueClasses
    references: list[Reference] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    _reads_label_files: bool = False

    @classmethod
    def from_sources(cls, prediction_source: Path, reference_source: Path, options: Options) -> Self:
        """Discover the references in ``reference_source``: a file, a directory, a table or a prepared data set."""
        predicted_classes, reference_classes = map(read_declared_classes, (prediction_source, reference_source))
        reader = cls(options.parse_aliases(), predicted_classes, reference_classes)
        reader.references = reader._find_references(reference_source, options)
        return reader

    def read_pair(self, reference: Reference, prediction: Path | None) -> MaskPair:
        pair = MaskPair(error=reference.error)
        if pair.error:
            return pair
        try:
            mask, scan = self._read_reference(reference, prediction)
            pair.grid = replace(scan, array=np.broadcast_to(np.uint8(0), scan.array.shape))
            pair.reference = self._compress_mask(mask, self.reference_classes)
            if prediction is None:
                raise InputError("PREDICTED contains no mask for this case.")
            if is_dicom_mask(prediction):
                grid_source = (reference.case and reference.case.series) or scan
                mask = self._read_annotation(prediction, grid_source, allow_missing=True)
            else:
                mask, _ = self._read_file(prediction, scan)
            pair.prediction = self._compress_mask(mask, self.predicted_classes)
        except InputError as error:
            pair.error = str(error)
        return pair

    def _find_references(self, source: Path, options: Options) -> list[Reference]:
        table, suffix = source / "cases.csv" if source.is_dir() else source, options.label_suffix
        if is_dataset(source):
            discovery = find_cases(source, labelled=True)
        elif table.is_file() and table.suffix.lower() == ".csv":
            # Discovery would reject --structure for masks without names, though the predictions may need it.
            if options.structures and not any(is_dicom_mask(Path(row.label or "")) for row in read_table(table)):
                self._reads_label_files, options = True, replace(options, structures=())
            discovery = find_cases(table if suffix is None else source, options, labelled=True)
            self.reference_classes = build_classes(discovery.label_names, {})
        else:
            masks = find_masks(source)
            if suffix is not None or not (annotated_series := find_annotated_series(source, masks, options)):
                masks = masks if suffix is None else select_by_suffix(masks, suffix, "--true-suffix")
                return [Reference(name, name, path) for name, path in masks.items()]
            discovery, self.reference_classes = annotated_series, build_classes(annotated_series.label_names, {})
        self.errors = discovery.errors
        splits = complete_splits([*discovery.cases, *discovery.refused], {})
        references = [
            Reference(case.name, case.patient, Path(case.label_source), splits[case.name], Path(case.source), case)
            for case in discovery.cases
            if case.label_source
        ]
        for entry in discovery.refused:
            path, patient = Path(entry.source), entry.patient or entry.name
            references.append(Reference(entry.name, patient, path, splits[entry.name], path, error=entry.reason))
        return references

    def _read_reference(self, reference: Reference, prediction: Path | None) -> tuple[Mask, Scan]:
        if reference.case:
            scan = reference.case.read()
            if self._reads_label_files:
                return self._read_file(reference.file, scan)
            return reference.case.read_raw_label(scan), scan
        if not is_dicom_mask(reference.file):
            return self._read_file(reference.file, None)
        from data_prep.annotations.dicom_files import read_annotation_grid

        # A SEG may omit empty slices and an RTSTRUCT has no grid, so the grid also depends on the prediction.
        if prediction and not is_dicom_mask(prediction):
            _, scan = self._read_file(prediction, None)
        else:
            scan = read_annotation_grid(*filter(None, (reference.file, prediction)))
        return self._read_annotation(reference.file, scan, allow_missing=False), scan

    def _read_annotation(self, path: Path, grid_source: Series | Scan, *, allow_missing: bool) -> Mask:
        from data_prep.annotations.dicom_files import read_annotation

        return read_annotation(path, grid_source, structures=self.structures or None, allow_missing=allow_missing)

    def _read_file(self, path: Path, grid_source: Scan | None) -> tuple[Mask, Scan]:
        """Read a volume or an image file. ``--structure`` applies only if it names its classes."""

        def read_structures(structures: Structures | None) -> tuple[Mask, Scan]:
            if grid_source is None:
                return read_mask_with_grid(path, structures=structures)
            return read_mask_file(path, grid_source, structures=structures), grid_source

        if self.structures:
            with suppress(InputError):
                if not (result := read_structures(None))[0].names:
                    return result
        return read_structures(self.structures or None)

    def _compress_mask(self, mask: Mask, declared: ValueClasses) -> CompressedMask:
        data = isal_zlib.compress(pickle.dumps((mask.array, mask.values), protocol=5), 1)
        return CompressedMask(data, select_classes(get_value_classes(mask, declared), self.structures))
