"""Sidecar files that name the classes of a mask: class lists, colour maps and label descriptions."""

import csv
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from data_prep.annotations.classes import Color
from data_prep.errors import InputError
from data_prep.utils.filenames import format_list, get_stem, is_raster_image, is_volume
from data_prep.utils.storage import DATASET_MARKER, OUTPUT_MARKER

_LIST_NAMES = ("labelmap.txt", "label_map.txt", "classes.txt", "class_names.txt", "label_names.txt")
_TABLE_SUFFIXES = (".txt", ".ctbl", ".label", ".csv", ".lut")
_MAX_TABLE_BYTES = 4 << 20
_BACKGROUND = re.compile(r"_*(back_?ground|bg|unlabell?ed|clear label|none|void)_*", re.IGNORECASE)
# A mask in such a directory is nested one additional level below the root of its data set.
_NESTING_DIRECTORY = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?|(label|mask|annotation|segmentation)s?")
_RGB = r"(?P<red>\d+)[\s,]+(?P<green>\d+)[\s,]+(?P<blue>\d+)"
_ITK_SNAP_LINE = re.compile(rf'(?P<value>\d+)\s+{_RGB}\s+[\d.]+\s+[01]\s+[01]\s+"(?P<name>.*)"')
_SLICER_LINE = re.compile(rf"(?P<value>\d+)\s+(?P<name>\S*[^\s\d.-]\S*)\s+{_RGB}\s+\d+")
_LIST_LINES = (
    re.compile(rf"(?P<name>[^:]+):\s*{_RGB}\s*(:.*)?"),  # CVAT
    re.compile(r"(?P<value>\d+)\s*[\s:,=]\s*(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)\s*[:,=\t]\s*(?P<value>\d+)"),
    re.compile(r"(?P<name>[^:]+):*"),
)


@dataclass(frozen=True)
class ClassTable:
    """The name, and optionally the colour, of each value other than 0."""

    names: dict[int, str] = field(default_factory=dict)
    colors: dict[int, Color] = field(default_factory=dict)
    background_color: Color | None = None


def find_class_table(mask_path: Path) -> ClassTable:
    """Return the nearest table in the directory of ``mask_path`` or its parents, or an empty table.

    Raises:
        InputError: If that table is malformed, or two tables in one directory conflict.
    """
    directories = list(mask_path.absolute().parents[:3])
    if not any(_NESTING_DIRECTORY.fullmatch(directory.name.lower()) for directory in directories[1:2]):
        del directories[2:]
    for directory in directories:
        if (directory / DATASET_MARKER).exists():
            break
        tables = {}
        with suppress(OSError):
            for path, mask_stem in _list_tables(directory, directory.stat().st_mtime_ns):
                if mask_stem in (None, get_stem(mask_path)) and (table := _read_table(path)).names:
                    if mask_stem:
                        return table
                    tables[path] = table
        if tables:
            table = max(tables.values(), key=lambda candidate: len(candidate.colors))
            if any(other.names != table.names for other in tables.values()):
                raise InputError(f"{format_list(list(map(str, tables)))} name different classes. Keep only one.")
            return table
        if (directory / OUTPUT_MARKER).exists():
            break
    return ClassTable()


@lru_cache(maxsize=64)
def _list_tables(directory: Path, modification_time: int) -> list[tuple[Path, str | None]]:
    """List each table with the stem of the mask it is named after, if any. ``modification_time`` keys the cache."""
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    mask_stems = {get_stem(path) for path in paths if is_volume(path) or is_raster_image(path)}
    tables = []
    for path in paths:
        is_known_name = path.name.lower() in (*_LIST_NAMES, "dataset.json")
        if is_known_name or (path.suffix.lower() in _TABLE_SUFFIXES and _read_table(path).names):
            mask_stem = path.stem.removesuffix("_ColorTable")
            tables.append((path, mask_stem if mask_stem in mask_stems else None))
    return tables


def _read_table(path: Path) -> ClassTable:
    if not path.is_file() or path.stat().st_size > _MAX_TABLE_BYTES:
        return ClassTable()
    content = path.read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return _parse_table(path, content.decode(encoding, errors="replace"))


@lru_cache(maxsize=16)
def _parse_table(path: Path, text: str) -> ClassTable:
    if path.name.lower() == "dataset.json":
        return _parse_dataset_json(text)
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if lines and lines[0].replace('"', "").startswith("LabelValue,Name,"):  # 3D Slicer's CSV colour table.
        rows = [row for row in csv.reader(lines[1:]) if len(row) > 1 and row[0].isdigit()]
        return ClassTable({int(row[0]): row[1] for row in rows if 0 < int(row[0]) < 256})
    is_class_list = path.name.lower() in _LIST_NAMES
    lines = [line for line in lines if line != "__ignore__"]  # labelme's value -1.
    for pattern in (_ITK_SNAP_LINE, _SLICER_LINE, *(_LIST_LINES if is_class_list else ())):
        entries = [match.groupdict() for line in lines if (match := pattern.fullmatch(line))]
        if entries and len(entries) == len(lines):
            return _build_table(entries)
    if is_class_list and lines:
        raise InputError(f"{path} is not a class list. Write one NAME, VALUE NAME or NAME:R,G,B on each line.")
    return ClassTable()


def _build_table(entries: list[dict[str, str]]) -> ClassTable:
    names: dict[int, str] = {}
    colors: dict[int, Color] = {}
    background_color = None
    has_background = bool(_BACKGROUND.fullmatch(entries[0]["name"].strip()))
    for index, entry in enumerate(entries, start=0 if has_background else 1):
        name, value = entry["name"].strip(), int(entry.get("value", index))
        color = tuple(int(entry[channel]) for channel in ("red", "green", "blue")) if "red" in entry else None
        if value == 0 or ("value" not in entry and _BACKGROUND.fullmatch(name) and color == (0, 0, 0)):
            background_color = color
        elif value < 256:
            names[value] = name
            colors |= {value: color} if color else {}
    if any(entry.get("value") == "0" for entry in entries) and not has_background and "red" not in entries[0]:
        return ClassTable()  # Its value 0 is a class, so it describes an object detection format, not a mask.
    return ClassTable(names, colors, background_color)


def _parse_dataset_json(text: str) -> ClassTable:
    """Decathlon maps values to names, and nnU-Net names to values. Discovery reports a malformed file."""
    with suppress(ValueError, TypeError, AttributeError, KeyError):
        content = json.loads(text)
        pairs = [
            (int(key), value) if isinstance(value, str) and key.isdigit() else (int(value), key)
            for key, value in content["labels"].items()
            if not isinstance(value, list)
        ]
        if content.get("format") != "dualclaw-dataset":
            return ClassTable({value: name for value, name in pairs if 0 < value < 256})
    return ClassTable()
