"""Atomic file writes, directory locks, and JSON and CSV serialization."""

import csv
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_prep.errors import InputError

# Any directory that holds this file was written by dualclaw, and is never searched for scans or labels.
OUTPUT_MARKER = ".dualclaw-output"
# The directory in a prepared data set that holds the state of its conversion.
DATASET_MARKER = ".dualclaw-dataset"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside ``path``, with the same suffixes, that replaces it unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{os.getpid()}-{threading.get_ident()}{''.join(path.suffixes[-2:])}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path, lock_file: str = ".lock") -> Iterator[None]:
    """Create ``directory`` and hold its lock without blocking. A process that is killed releases its locks.

    Args:
        directory: The directory that the caller is about to write to.
        lock_file: The path of the lock file, relative to ``directory``.

    Raises:
        InputError: If another process, or another caller in this process, holds the lock.
    """
    from filelock import FileLock, Timeout

    (directory / lock_file).parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / lock_file, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another process is writing to {directory}. Wait for it to end, or name another directory."
        ) from None
    with lock:
        yield


def write_text(path: Path, text: str, *, mode: int = 0o666) -> None:
    """The file has the permission bits ``mode``, less the umask, before any of ``text`` is written."""
    with write_atomically(path) as temporary_path:
        temporary_path.touch(mode)
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Any, *, mode: int = 0o666) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", mode=mode)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Write a table for spreadsheets. Text that they would run as a formula gets a leading apostrophe."""

    def escape_cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, columns))
        writer.writerows([escape_cell(row.get(column)) for column in columns] for row in rows)
