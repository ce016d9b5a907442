"""Accessors for pydicom's raw data elements.

Converting an element costs more than parsing it, and depends on a VR that exports often get wrong. The type of
every tag read here is fixed by the standard, so its bytes are enough.
"""

import math
from functools import cache

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag


@cache
def get_tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def get_bytes(dataset: Dataset, keyword: str) -> bytes:
    """Return the bytes of a value: empty if it is absent, or truncated by the end of the file."""
    element = dataset.get_item(get_tag(keyword), keep_deferred=True)
    if element is None or not element.value:
        return b""
    if isinstance(element, RawDataElement):
        return element.value if len(element.value) == element.length else b""
    values = element.value if isinstance(element.value, MultiValue) else [element.value]
    return "\\".join(map(str, values)).encode()


def get_code(dataset: Dataset, keyword: str) -> str:
    """Return a value in DICOM's default character set: a UID, a code, a time or a number."""
    return get_bytes(dataset, keyword).decode("latin-1").strip(" \0")


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return free text, in the file's own character set."""
    if (stored := get_bytes(dataset, keyword)).isascii() and b"\x1b" not in stored:  # ESC switches the character set.
        return get_code(dataset, keyword)
    value = dataset[get_tag(keyword)].value
    return (value if isinstance(value, str) else "\\".join(map(str, value))).strip(" \0")


def get_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return the values of a decimal or integer string. Raises ValueError unless each is a finite number."""
    value = get_code(dataset, keyword)
    parsed = tuple(map(float, value.split("\\"))) if value.strip("\\ ") else ()
    if not all(map(math.isfinite, parsed)):
        raise ValueError(keyword)
    return parsed


def get_optional_number(dataset: Dataset, keyword: str) -> float | None:
    """Return a number that does not affect geometry, or None if it is absent or malformed."""
    try:
        return get_numbers(dataset, keyword)[0]
    except ValueError, IndexError:
        return None


def get_uint16(dataset: Dataset, keyword: str, *, signed: bool = False) -> int | None:
    """Return a binary 16-bit integer."""
    element = dataset.get_item(get_tag(keyword), keep_deferred=True)
    if element is not None and isinstance(element.value, int):
        return element.value
    value = get_bytes(dataset, keyword)
    big_endian = dataset.original_encoding[1] is False
    return int.from_bytes(value[:2], "big" if big_endian else "little", signed=signed) if value else None


def get_items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """Return the items at the end of a path of nested sequences; none if any of them is absent."""
    items = [dataset]
    for keyword in keywords:
        tag = get_tag(keyword)
        items = [item for parent in items if tag in parent for item in parent[tag].value or ()]
    return items
