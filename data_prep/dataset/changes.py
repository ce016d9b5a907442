"""The difference between an existing data set and its source, and the guards against replacing or deleting too much."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Self

from data_prep.case import Case
from data_prep.dataset import PreparedCase
from data_prep.dataset.writer import StoredCase
from data_prep.errors import InputError
from data_prep.utils.filenames import format_count, format_list

# The fraction of cases that a run may lose. A single patient's cases may exceed it, but must be under half.
_MAX_LOST_FRACTION = 0.2
# A missing source directory with at least this many patients counts as a missing site, not as a withdrawal.
_MIN_SITE_PATIENTS = 3


@dataclass(frozen=True)
class ChangeSet:
    """The current cases matched to the previous ones. Removed and unlabelled cases have their previous names.

    Attributes:
        predecessors: The previous case that each current case replaces, matched by name or else by image digest.
        same_source_names: The current cases with the same source image and mask as their predecessor.
        has_recognised_majority: Whether most predecessors have the same source, or the same image and a missing label.
    """

    previous_cases: Mapping[str, StoredCase]
    predecessors: dict[str, StoredCase]
    same_source_names: set[str]
    has_recognised_majority: bool
    removed_names: list[str]
    unlabelled_names: list[str]

    @classmethod
    def from_cases(
        cls, previous: Mapping[str, StoredCase], current: Mapping[str, StoredCase], sources: Mapping[str, Case]
    ) -> Self:
        predecessors = {name: previous[name] for name in current if name in previous}
        unmatched_cases = {stored.record.digest: stored for name, stored in previous.items() if name not in current}
        for name, stored in current.items():
            if name not in predecessors and stored.record.digest in unmatched_cases:
                predecessors[name] = unmatched_cases.pop(stored.record.digest)
        same_source_names, unlabelled_names, recognised_count = set(), [], 0
        for name, predecessor in predecessors.items():
            old, new = predecessor.record, current[name].record
            if has_same_source := new.has_same_source(old, sources[name].legacy_fingerprint):
                same_source_names.add(name)
            if old.classes is not None and new.classes is None:
                unlabelled_names.append(predecessor.files.name)
            recognised_count += has_same_source or (old.digest == new.digest and None in (old.classes, new.classes))
        removed_names = sorted(previous.keys() - {stored.files.name for stored in predecessors.values()})
        has_majority = 2 * recognised_count > len(predecessors)
        return cls(previous, predecessors, same_source_names, has_majority, removed_names, unlabelled_names)

    def check_removals(self, directory: Path, entries: Mapping[str, PreparedCase], reasons: Sequence[str]) -> None:
        """Raise ``InputError`` if the losses suggest an unmounted or partially copied source.

        Args:
            directory: The data set.
            entries: The previous cases' entries in ``dataset.json``, if it exists.
            reasons: The reasons for this run's rejections.
        """
        lost = {*self.removed_names, *self.unlabelled_names}
        patients = {entries[name].patient if name in entries else name for name in lost}
        fraction = len(lost) / len(self.previous_cases)
        if fraction >= 0.5 or (len(patients) > 1 and fraction > _MAX_LOST_FRACTION) or _is_site_lost(entries, lost):
            actions = (("remove", "case", self.removed_names), ("delete", "label", self.unlabelled_names))
            losses = " and ".join(
                f"{verb} {format_count(len(names), noun)} ({format_list(names)})"
                for verb, noun, names in actions
                if names
            )
            message = (
                f"This run would {losses} of the {len(self.previous_cases)} in {directory}, so nothing was changed. "
                "Check that the whole source is mounted and that the options are the same. "
                "To remove them intentionally, pass --allow-removal."
            )
            raise InputError("\n".join([message, *reasons[:8]]))


def _is_site_lost(entries: Mapping[str, PreparedCase], lost: Collection[str]) -> bool:
    cases_by_directory: dict[PurePath, list[PreparedCase]] = defaultdict(list)
    for case in entries.values():
        for parent in PurePath(case.source).parents:
            cases_by_directory[parent].append(case)
    return any(
        all(case.name in lost for case in cases) and len({case.patient for case in cases}) >= _MIN_SITE_PATIENTS
        for cases in cases_by_directory.values()
    )


def hash_source_paths(source: Path) -> list[str]:
    """Hash ``source`` and then its equivalent path: a directory and its ``cases.csv`` are the same source."""
    path = source.resolve()
    paths = [path, path.parent if path.name == "cases.csv" else path / "cases.csv"]
    return [hashlib.sha256(ascii(path).encode()).hexdigest()[:16] for path in paths]


def build_source_error(directory: Path, source: Path) -> InputError:
    return InputError(
        f"{directory} was converted from another source than {source}, so nothing was changed. "
        "Set --out to a new directory, or pass --allow-removal to replace its cases."
    )
