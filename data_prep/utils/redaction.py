"""Removing paths and identifiers from messages."""

import os
import re
from bisect import bisect_right
from pathlib import Path

from data_prep.utils.filenames import KNOWN_SUFFIXES, get_stem

PATH_PLACEHOLDER = "<path>"
_MAX_SPAN_LENGTH = 1024
_SUFFIXES = (*KNOWN_SUFFIXES, ".raw", ".zraw", ".roi")
_SUFFIX = rf"(?i:{'|'.join(map(re.escape, _SUFFIXES))})\b"
# A span neither starts nor ends inside a word or a decimal number. An underscore separates words.
_SPAN_START = re.compile(r"(?<![^\W_])(?!(?<=\d\.)\d)\S")
_SPAN_END = re.compile(r"(?<=\S)(?![^\W_]|(?<=\d)\.\d)")
_SEPARATOR = re.compile(r"[/\\]")
# Text that is sensitive by its form alone. The names in a path may have up to five words.
_WORD = r"[^\s/\\]*[^\s/\\.:;]"
_NAME = rf"{_WORD}(?: {_WORD}){{0,4}}?"
_REST_OF_PATH = rf"(?:{_NAME}[/\\])*(?:{_NAME}{_SUFFIX}|\S*[^\s.,:;)'\"])"
_ABSOLUTE_PATH = re.compile(rf"(?<![^\s('\"\[=])(?:~|\.\.?|[A-Za-z]:|\\)?[/\\]{_REST_OF_PATH}")
_CHILD_PATH = re.compile(rf"[/\\]{_REST_OF_PATH}")
_FILE_NAME = re.compile(rf"(?<![^\s('\"\[=])\w\S*{_SUFFIX}")
# Directory and file names that may also be words of a message.
_COMMON_WORD = re.compile(r"[a-z]+|[A-Z]|CT|MRI?|PET|DICOM|SEG|RTSTRUCT|NIfTI|NRRD|PNG|JPEG|TIFF")
_DICOM_UID = re.compile(r"2\.25\.\d{8,}|\d+(?:\.\d+){4,}")


class Redactor:
    """Replaces registered identifiers, and any path, file name or DICOM UID, in free text.

    A path is recognised because it is registered, because it exists, or by its form. The first two give its exact
    extent even if it contains spaces.

    Example:
        >>> redactor = Redactor()
        >>> redactor.add_identifier("Smith", "case_1")
        >>> redactor.redact_text("The mask of Smith is /data/labels/a.png.")
        'The mask of case_1 is <path>.'
    """

    def __init__(self) -> None:
        self._replacements: dict[str, str] = {}
        self._directories: set[str] = set()

    def add_identifier(self, identifier: str, replacement: str) -> None:
        """The first replacement of an identifier is kept. Integers below 1000 look like counts, and are ignored."""
        if not re.fullmatch(r"0|[1-9]\d{0,2}|\W*", identifier):
            self._replacements.setdefault(identifier, replacement)

    def add_path(self, path: Path | str, replacement: str = PATH_PLACEHOLDER) -> None:
        """Register a path, which need not exist. Its parent directories become ``PATH_PLACEHOLDER``."""
        path = Path(path)
        for parent in (path, *path.parents):
            if parent.name:
                self._directories.add(str(parent))
            if len(parent.parts) > 1:
                self.add_identifier(str(parent), replacement if parent is path else PATH_PLACEHOLDER)
        if get_stem(path) != path.name:
            self.add_identifier(path.name, PATH_PLACEHOLDER)

    def add_source(self, source: Path | str, replacement: str = PATH_PLACEHOLDER) -> None:
        """Register a path, and also each name in it: a directory is often named after its patient."""
        self.add_path(source, replacement)
        for name in (*Path(source).parts, get_stem(Path(source))):
            if not _COMMON_WORD.fullmatch(name):
                self.add_identifier(name, PATH_PLACEHOLDER)

    def redact_text(self, text: str) -> str:
        span_ends = [match.start() for match in _SPAN_END.finditer(text)]
        parts, position = [], 0
        for match in _SPAN_START.finditer(text):
            if (start := match.start()) >= position:
                ends = span_ends[bisect_right(span_ends, start) : bisect_right(span_ends, start + _MAX_SPAN_LENGTH)]
                if span := self._match_span(text, start, ends):
                    parts += [text[position:start], span[1]]
                    position = span[0]
        return "".join([*parts, text[position:]])

    def _match_span(self, text: str, start: int, ends: list[int]) -> tuple[int, str] | None:
        """Return the end and the replacement of the sensitive span that begins at ``start``, if there is one."""
        separator = _SEPARATOR.search(text, start)
        root = text[start : separator.end()] if separator else ""
        on_disk = os.path.isdir(root)  # noqa: PTH112 (a message is no valid path, and Path would normalise it)
        for end in reversed(ends):
            span = text[start:end]
            is_path = on_disk and len(span) > len(root) and span[-1] not in "./" and os.path.lexists(span)
            # No sentence starts in lower case, so there a common word is the relative directory of that name.
            is_path |= start == 0 and span.islower() and span in self._directories
            child = _CHILD_PATH.match(text, end)
            if child and (is_path or span in self._directories or span in self._replacements):
                return child.end(), PATH_PLACEHOLDER
            if is_path or span in self._replacements:
                file_name = _FILE_NAME.match(text, start)
                if file_name and file_name.end() > end:
                    return file_name.end(), PATH_PLACEHOLDER
                return end, self._replacements.get(span, PATH_PLACEHOLDER)
        if match := _ABSOLUTE_PATH.match(text, start) or _FILE_NAME.match(text, start):
            return match.end(), PATH_PLACEHOLDER
        return (match.end(), "<UID>") if (match := _DICOM_UID.match(text, start)) else None
