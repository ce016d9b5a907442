"""Assigning a split and a predicted mask to each case."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from data_prep.case import Case, RejectedCase
from data_prep.discovery import words
from data_prep.discovery.pairing import split_suffixes
from data_prep.errors import InputError
from data_prep.utils.filenames import format_list


def complete_splits(entries: Sequence[Case | RejectedCase], inferred: Mapping[str, str]) -> dict[str, str]:
    """Each entry's split by name: its own, else that in ``inferred``, else its patient's, else ``unmarked``."""
    splits = {entry.name: entry.split or inferred.get(entry.name) for entry in entries}
    by_patient = {entry.patient: splits[entry.name] for entry in entries if entry.patient and splits[entry.name]}
    return {entry.name: splits[entry.name] or by_patient.get(entry.patient) or "unmarked" for entry in entries}


def select_by_suffix(masks: Mapping[str, Path], suffix: str, option: str) -> dict[str, Path]:
    """The masks whose names end in ``suffix``, under their names without it."""
    selected = {name.removesuffix(suffix).rstrip("_-. "): path for name, path in masks.items() if name.endswith(suffix)}
    if not selected:
        raise InputError(f"No mask name ends in {suffix!r}: found {format_list(list(masks), 3)}. Check {option}.")
    return selected


def pair_predictions(cases: Mapping[str, str], masks: Mapping[str, Path], *, exact: bool) -> dict[str, Path]:
    """The mask path of each case that has one.

    Args:
        cases: For each case name, the name to match against ``masks``.
        masks: The mask paths by name.
        exact: Whether the names must be equal. Otherwise either side may have a suffix common to all its names.
    """
    for case_suffix in _find_common_suffixes(list(cases.values())):
        cases_by_stem = {name.removesuffix(case_suffix): case for case, name in cases.items()}
        pairs_by_suffix: dict[str, dict[str, Path]] = {}
        for name, path in masks.items():
            candidates = [] if exact else [parts for parts in split_suffixes(name) if _is_type_suffix(parts[1])]
            for stem, suffix in [(name, ""), *candidates]:
                if stem in cases_by_stem:
                    pairs_by_suffix.setdefault(suffix, {})[cases_by_stem[stem]] = path
                    break  # The longest matching stem wins: a_2_pred belongs to a_2, not to a.
        if len(pairs_by_suffix) > 1:
            raise InputError(
                f"The predictions match with several suffixes: {format_list(list(map(repr, pairs_by_suffix)))}. "
                "Choose with --predicted-suffix."
            )
        if pairs_by_suffix:
            return pairs_by_suffix.popitem()[1]
    return {}


def _find_common_suffixes(names: list[str]) -> list[str]:
    """Shortest first. With a single name, a suffix may identify the case, so only one that denotes a label counts."""
    suffixes = [suffix for _, suffix in split_suffixes(names[0]) if len(names) > 1 or words.is_label_directory(suffix)]
    common = [suffix for suffix in suffixes if _is_type_suffix(suffix) and all(name.endswith(suffix) for name in names)]
    return ["", *sorted(common, key=len)]


def _is_type_suffix(suffix: str) -> bool:
    """``_pred`` denotes a file type, whereas ``_2`` denotes another case."""
    return any(map(str.isalpha, suffix))
