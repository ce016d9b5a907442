"""Parsing ``cases.csv``, including the dialects that spreadsheets and editors write."""

import csv
import difflib
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from data_prep.discovery.words import SPLITS
from data_prep.errors import InputError

_COLUMNS = {
    "image": ("image", "images", "scan", "photo"),
    "label": ("label", "labels", "mask", "masks", "segmentation"),
    "patient": ("patient", "patients", "subject"),
    "split": ("split", "splits", "set", "subset"),
    "modality": ("modality",),
}
_ENDINGS = {"image": ("path", "file"), "label": ("path", "file"), "patient": ("id",)}
_SPELLINGS = {
    name + end: key for key, names in _COLUMNS.items() for name in names for end in ("", *_ENDINGS.get(key, ()))
}
_MODALITIES = {"ct": "ct", "mr": "mr", "mri": "mr", "photo": "photo", "slices": "slices"}
_COLUMNS_HELP = "The columns are image, label, patient, split and modality; only image is required."


@dataclass(frozen=True)
class Row:
    line: int
    image: str
    label: str
    patient: str
    split: str | None
    modality: str | None


def read_table(path: Path) -> list[Row]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from error
    try:
        header, lines = _split_rows(path, text)
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV file ({error}). Check its quotes.") from error
    columns = _map_columns(path, header)
    rows = []
    patients: dict[str, str] = {}
    for line, cells in lines:
        if not any(cells) or cells == header or cells[0].startswith(("# ", "```")):
            continue
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line} has more cells than the header. Quote values that contain commas.")
        values = dict.fromkeys(_COLUMNS, "") | {name: cells[i] for name, i in columns.items() if i < len(cells)}
        if not values["split"] and "split" in columns and values["patient"].casefold() in SPLITS:
            raise InputError(f"{path}, line {line} has {values['patient']!r} as its patient. Add the missing cell.")
        if not values["image"]:
            raise InputError(f"{path}, line {line} names no image. Fill it in, or remove the line.")
        split = _parse_choice(path, line, "split", values["split"], SPLITS)
        modality = _parse_choice(path, line, "modality", values["modality"], _MODALITIES)
        # Spellings that differ only in case or Unicode form are one patient, who must not leak into two splits.
        patient = unicodedata.normalize("NFC", " ".join(values["patient"].split()))
        patient = patients.setdefault(_fold_case(patient), patient)
        rows.append(Row(line, values["image"], values["label"], patient, split, modality))
    if not rows:
        raise InputError(f"{path} lists no cases below its header.")
    return rows


def _split_rows(path: Path, text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header and the numbered rows. Select the header line and separator that yield most column names."""
    best: tuple[int, str, int] = (0, ",", 0)
    lines = text.split("\n")
    for line_index, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            known_columns = {_SPELLINGS.get(_get_key(cell)) for cell in cells} - {None}
            if "image" in known_columns and len(known_columns) > best[0]:
                best = (len(known_columns), separator, line_index)
    if not best[0]:
        first_line = next((line for line in lines if line.strip()), "")[:60]
        raise InputError(f"{path} has no header with an image column; it starts with {first_line!r}. {_COLUMNS_HELP}")
    _, separator, line_index = best
    reader = csv.reader(io.StringIO("\n".join(lines[line_index:])), delimiter=separator, skipinitialspace=True)
    table = [(line_index + reader.line_num, [_clean_cell(cell) for cell in cells]) for cells in reader]
    if unclosed := [line for line, cells in table[1:] if any(separator in cell and "\n" in cell for cell in cells)]:
        raise csv.Error(f"a quote is still open in line {unclosed[0]}")
    return table[0][1], table[1:]


def _clean_cell(cell: str) -> str:
    return re.sub("[\0\u200b\ufeff]", "", cell).strip().strip('"')


def _get_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", _fold_case(name))


def _map_columns(path: Path, header: list[str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    # Canonical names first, so that an extra "subject" or "mask" column does not compete with them.
    for index, name in sorted(enumerate(header), key=lambda pair: _get_key(pair[1]) not in _COLUMNS):
        if column := _SPELLINGS.get(_get_key(name)):
            if column in columns and (_get_key(name) == column or _get_key(header[columns[column]]) != column):
                raise InputError(f"{path} has two {column} columns, {header[columns[column]]} and {name}. Remove one.")
            columns.setdefault(column, index)
    for index, name in enumerate(header):
        similar = difflib.get_close_matches(_get_key(name), set(_COLUMNS) - set(columns), n=1, cutoff=0.75)
        if similar and index not in columns.values():
            raise InputError(f"{path} has a column {name!r}. If that means {similar[0]}, rename it. {_COLUMNS_HELP}")
    return columns


def _parse_choice(path: Path, line: int, column: str, value: str, allowed: dict[str, str]) -> str | None:
    if value and _get_key(value) not in allowed:
        choices = ", ".join(dict.fromkeys(allowed.values()))
        raise InputError(f"{path}, line {line}: the {column} is {value!r}, but must be one of {choices}, or empty.")
    return allowed.get(_get_key(value))


def locate_path(text: str, directory: Path) -> Path | None:
    """The file that a cell names, also as a case-insensitive Windows path. None if there is none."""
    try:
        if (directory / text).exists():
            return directory / text
        windows_path = PureWindowsPath(text)
        parts = windows_path.parts[1:] if windows_path.anchor else windows_path.parts
        # An absolute path from another machine: try each of its suffixes relative to the table's directory.
        starts = range(len(parts) if windows_path.anchor else 1)
        directory_name = _fold_case(directory.resolve().name)
        for start in starts:
            is_unambiguous = start == 0 or len(parts) - start > 1 or _fold_case(parts[start - 1]) == directory_name
            if is_unambiguous and (path := _resolve_ignoring_case(directory, parts[start:])):
                return path
    except OSError, ValueError:  # Too long, or otherwise invalid on this platform.
        pass
    return None


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _resolve_ignoring_case(directory: Path, parts: tuple[str, ...]) -> Path | None:
    for part in parts:
        if (directory / part).exists():
            directory /= part
            continue
        entries = directory.iterdir() if directory.is_dir() else ()
        matches = [path for path in entries if _fold_case(path.name) == _fold_case(part)]
        if len(matches) != 1:
            return None
        directory = matches[0]
    return directory
