"""The summary that is logged at the end of a run."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from data_prep.case import group_messages
from data_prep.errors import InputError
from data_prep.utils.filenames import format_count, format_list
from pipeline.outputs.records import Record

logger = logging.getLogger(__name__)

_MAX_NAMES_PER_LINE = 20
# Warnings that differ only in their numbers get one line each up to this count, and share a line beyond it.
_MAX_VARIANTS = 5


def log_summary(records: Sequence[Record], participle: str, skipped_count: int, report: Path) -> None:
    """Print the counts and the doubtful cases, skipped ones included. Raises InputError if any case was refused."""
    refusals = [(record.name, record.refusal) for record in records if record.refusal]
    doubtful = [record for record in records if record.status == "doubtful"]
    result_count = len(records) - len(refusals)
    skipped = "" if participle == "measured" else f"{skipped_count} done before, "  # measure never skips a mask.
    lines = [f"{result_count - skipped_count} {participle}, {skipped}{len(refusals)} refused."]
    if doubtful:
        verb = "is" if len(doubtful) == 1 else "are"
        lines.append(f"{len(doubtful)} of {format_count(result_count, 'result')} {verb} doubtful:")
        lines += [f"  {line}" for line in _group_warnings(doubtful)]
    logger.info("\n".join([*lines, f"Report: {report}"]))
    if refusals:
        raise InputError(
            "\n  ".join([f"{len(refusals)} of {len(records)} cases were refused.", *group_messages(refusals)])
        )


def _group_warnings(records: Sequence[Record]) -> list[str]:
    names_by_pattern: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for warning in record.quality_warnings:
            pattern = re.sub(r"-?\d[\d.,e+]*", "", warning.replace(record.source, ""))
            names_by_pattern[pattern][warning].append(record.name)
    lines = []
    for variants in names_by_pattern.values():
        if len(variants) <= _MAX_VARIANTS:
            lines += [f"{format_list(names, _MAX_NAMES_PER_LINE)}: {warning}" for warning, names in variants.items()]
        else:
            names = list(dict.fromkeys(name for group in variants.values() for name in group))
            example = f"{next(iter(variants))} (Values of {names[0]}; results.csv has each case's.)"
            lines.append(f"{format_list(names, _MAX_NAMES_PER_LINE)}: {example}")
    return lines
