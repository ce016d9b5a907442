"""The ``cases.csv`` within a directory, which describes the images that discovery finds there."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from data_prep.discovery.candidates import CaseCandidate
from data_prep.discovery.files import FileIndex
from data_prep.discovery.table import Row, locate_path, read_table
from data_prep.discovery.table_cases import attach_label, require_path
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.utils.filenames import format_list

# Also matches a file manager's copy, "cases (1).csv", and an editor's added ".txt".
_TABLE_NAME = re.compile(r"cases(?P<variant>[\W_\d].*)?\.(csv|tsv)(\.txt)?", re.IGNORECASE)


class DirectoryTable:
    """A table's rows, each with the paths that it references."""

    def __init__(self, path: Path, index: FileIndex) -> None:
        self.path = path
        self.rows = read_table(path)
        self._index = index
        self.images = {row: locate_path(row.image, path.parent) for row in self.rows}
        self.labels = {row: locate_path(row.label, path.parent) for row in self.rows if row.label}

    def find_files(self, paths: Iterable[Path | None]) -> set[Path]:
        """The files among ``paths``, as they are keyed in the file index."""
        resolved_paths = {path.resolve() for path in paths if path and path.is_file()}
        names = {path.name for path in (*resolved_paths, *filter(None, paths))}
        return {path for path in self._index.relative_paths if path.name in names and path.resolve() in resolved_paths}

    def require_images(self) -> None:
        missing = [(row, row.image) for row, path in self.images.items() if not path]
        self._reject_rows(missing, "match no file", "Correct or remove them. Paths are relative to the table.")

    def apply_rows(self, cases: Sequence[CaseCandidate], options: Options, *, with_labels: bool) -> None:
        """Set each case's patient, split, modality and label from its row."""
        rows_by_path = defaultdict(list)
        for row, path in self.images.items():
            rows_by_path[self._resolve_path(path)].append(row)
        matches: dict[Row, list[CaseCandidate]] = defaultdict(list)
        matched_rows: set[Row] = set()
        for case in (*cases, *self._index.excluded):
            path = self._resolve_path(case.path)
            keys = [*(() if case.is_file else (path / file.name for file in case.files)), path, *path.parents]
            groups = [rows_by_path[key] for key in keys if key in rows_by_path]
            matched_rows.update(row for rows in groups for row in rows)
            for rows in groups[:1]:
                if len({(row.patient, row.split, row.label) for row in rows}) > 1:
                    self._reject_rows([(row, row.image) for row in rows], "describe one image", "Keep one of them.")
                matches[rows[0]] += [case] if case not in self._index.excluded else []
        self._reject_rows(
            [(row, row.image) for row in self.rows if row not in matched_rows],
            "match no image that was found in the directory",
            "Correct or remove them, or give the table itself as the source.",
        )
        for row, row_cases in matches.items():
            for case in row_cases:
                case.patient, case.split = row.patient or case.patient, row.split or case.split
                case.modality = case.modality or row.modality
            if with_labels and row.label:
                self._attach_label(row_cases, row, options)

    def _attach_label(self, cases: list[CaseCandidate], row: Row, options: Options) -> None:
        try:
            label = require_path(self.path, row, row.label)
            if not (label.is_dir() and any(case.label for case in cases)):  # Otherwise its masks are paired already.
                attach_label(cases, label, self.path, self._index, options)
        except InputError as error:
            for case in cases:
                case.rejection = case.rejection or str(error)

    def _resolve_path(self, path: Path | None) -> Path:
        return Path(self._index.format_path(path)).resolve()

    def _reject_rows(self, cells: Sequence[tuple[Row, str]], cause: str, remedy: str) -> None:
        if cells:
            lines = [f"line {row.line} ({self._index.format_path(self.path.parent / text)})" for row, text in cells]
            table = self._index.format_path(self.path)
            raise InputError(f"In {table}, these rows {cause}: {format_list(lines, 20)}. {remedy}")


def find_table(index: FileIndex) -> DirectoryTable | None:
    """The source's only table. A file such as ``cases_clinical.csv`` counts only if it lists images."""
    tables = []
    for path in index.relative_paths:
        if match := _TABLE_NAME.fullmatch(path.name):
            with suppress(*[InputError] if match["variant"] else []):
                tables.append(DirectoryTable(path, index))
    if len(tables) > 1:
        paths = format_list([index.format_path(table.path) for table in tables], 20)
        raise InputError(f"There is more than one table of cases: {paths}. Merge them, or give one as the source.")
    return tables[0] if tables else None
