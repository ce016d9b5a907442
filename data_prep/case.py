"""Cases, and the result of discovering them in a source."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from data_prep.annotations.mask import Mask
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.filenames import format_list

if TYPE_CHECKING:
    from data_prep.dicom.series import Series


@dataclass(frozen=True)
class RejectedCase:
    """A rejected case. It keeps its patient and split, so that evaluation can count it."""

    name: str
    source: str
    reason: str
    patient: str = ""
    split: str | None = None


class SkippedFile(NamedTuple):
    source: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Case:
    """One scan, with an optional label. Nothing is decoded until it is read.

    Attributes:
        name: Unique within its ``DiscoveryResult``, and safe as a file name.
        source: Its path, for display.
        split: ``train``, ``val`` or ``test`` if the source specifies one.
        modality: Known before reading for all but NIfTI, NRRD and MHA files without a declared modality.
        fingerprinter: Computes ``fingerprint`` once. It reads the files, so discovery does not call it.
        legacy_fingerprint: What earlier releases stored as the fingerprint: a hash of file names, sizes and mtimes.
        label_source: Its label's path, for display; empty if it has none.
        archive_names: For a case in a zip, maps each extraction directory to the archive path that messages show.
    """

    name: str
    source: str
    patient: str
    fingerprinter: Callable[[], str]
    legacy_fingerprint: str = ""
    reader: Callable[[], Scan]
    split: str | None = None
    series: Series | None = None
    modality: str | None = None
    label_source: str = ""
    label_reader: Callable[[Scan], Mask] | None = None
    archive_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        """Changes with the content of its files, and with the options that determine how they are read."""
        return self.fingerprinter()

    def to_rejected_case(self, reason: str) -> RejectedCase:
        return RejectedCase(self.name, self.source, reason, self.patient, self.split)

    def read(self) -> Scan:
        self.fingerprinter()  # First, or a file replaced during the read would validate a stale cached result.
        with self._convert_exceptions():
            return self.reader()

    def read_label(self, scan: Scan) -> np.ndarray:
        """The label on the grid of ``scan``. 0/255 becomes 0/1; other label values are unchanged."""
        return self.read_raw_label(scan).to_labels()

    def read_raw_label(self, scan: Scan) -> Mask:
        if self.label_reader is None:
            raise InputError(f"{self.source} has no label. Add one, or name it in a cases.csv.")
        with self._convert_exceptions():
            return self.label_reader(scan)

    @contextmanager
    def _convert_exceptions(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(restore_archive_names(str(error), self.archive_names)) from error
        except MemoryError as error:
            raise InputError(f"{self.source} does not fit into memory. Crop it, or free some memory.") from error
        except Exception as error:  # Decoders raise many types, and one corrupt case must not abort a batch.
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"{self.source} cannot be read ({cause}). Copy or export it again.") from error


@dataclass
class DiscoveryResult:
    """The cases of a source.

    Attributes:
        refused: Rejected cases.
        skipped_files: Skipped files, which are neither a case nor a label, such as localizers.
        label_names: The name of each label value, where the source declares them.
        notes: The assumptions that discovery made.
        errors: Errors in the source that belong to no case, such as a label without an image.
    """

    cases: list[Case] = field(default_factory=list)
    refused: list[RejectedCase] = field(default_factory=list)
    skipped_files: list[SkippedFile] = field(default_factory=list)
    label_names: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def restore_archive_names(text: str, archive_names: Mapping[str, str]) -> str:
    for directory, archive in archive_names.items():
        text = text.replace(directory, archive)
    return text


def group_messages(messages: Sequence[tuple[str, str]]) -> list[str]:
    """One line for each distinct text of ``(name, text)`` pairs, so that 500 equal messages take one line."""
    names = defaultdict(list)
    for name, text in messages:
        names[text].append(name)
    return [f"{format_list(group, 3)}: {text}" for text, group in names.items()]
