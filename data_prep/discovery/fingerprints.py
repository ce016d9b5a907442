"""Hashes of a case's files, which determine whether a cached result is still valid."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from data_prep.annotations.class_tables import find_class_table
from data_prep.discovery.files import FileIndex
from data_prep.errors import InputError

_SAMPLE_BYTES = 8 * 1024
_SAMPLE_INTERVAL = 256 * 1024
_DATA_FILE_FIELD = re.compile(rb"^(?:ElementDataFile|data ?file) *[=:] *(.+?)\s*$", re.MULTILINE | re.IGNORECASE)


def compute_fingerprint(
    index: FileIndex, files: Sequence[Path], slices: Sequence[Path], settings: object, masks: Sequence[Path] = ()
) -> str:
    """Hash ``settings``, the content of ``files``, samples of DICOM ``slices`` and the class tables of ``masks``."""
    files = [*files, *(data for path in files for data in find_data_files(path))]
    digests = [(path.name, _hash_file(path)) for path in files]
    digests += [(path.name, _hash_samples(path, index)) for path in dict.fromkeys(slices)]
    for path in masks:
        try:
            if (table := find_class_table(path)).names:
                digests.append((path.name, repr(table)))
        except InputError:  # The case is rejected when its mask is read.
            digests.append((path.name, "invalid class table"))
    return hash_value((digests, settings))


def hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _hash_file(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:  # An unreadable file is rejected when it is decoded.
        return hashlib.file_digest(file, lambda: hashlib.sha1(usedforsecurity=False)).hexdigest()
    return ""


def _hash_samples(path: Path, index: FileIndex) -> str:
    """The header and the sampled rows identify the patient; the modification time reveals an edit elsewhere."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        size = path.stat().st_size
        if size <= _SAMPLE_INTERVAL // 2:
            return _hash_file(path)
        digest = hashlib.sha1(ascii(index.get_stamp(path)).encode(), usedforsecurity=False)
        sample_count = max(2, size // _SAMPLE_INTERVAL)
        for sample_index in range(sample_count):
            file.seek(sample_index * size // sample_count)
            digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()
    return ""


def find_data_files(header: Path) -> list[Path]:
    """The files that hold the voxels of a detached MetaImage or NRRD header. Any other file has none."""
    with suppress(OSError):
        if header.suffix.lower() in (".mhd", ".nhdr") and (field := _DATA_FILE_FIELD.search(header.read_bytes())):
            name = field[1].decode(errors="surrogateescape")
            if (header.parent / name).is_file():
                return [header.parent / name]
            # A list of files, or a printf pattern.
            return sorted(path for path in header.parent.iterdir() if {".raw", ".zraw"}.intersection(path.suffixes))
    return []
