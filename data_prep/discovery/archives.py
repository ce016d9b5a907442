"""Extracting zip members into temporary directories that do not outlive their process."""

import atexit
import os
import re
import shutil
import signal
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_PREFIX = "dualclaw-zip-"
_HEADER_BYTES = 64 * 1024
# The PixelData tag, the VR if it is explicit, and the value length.
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00(?:O[BW]\0\0)?(.{4})", re.DOTALL)
_FRAGMENT_TAG = b"\xfe\xff\x00\xe0"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_MAX_OFFSET_TABLE_BYTES = 4
# The SOP class of segmentations, and the NumberOfFrames tag.
_NEEDS_PIXELS = (b"1.2.840.10008.5.1.4.1.1.66", b"\x28\x00\x08\x00")
# This process's directories with their locks. A forked child inherits the entries, hence the process ID.
_directories: list[tuple[int, Path, object]] = []


def create_extraction_directory() -> Path:
    """Return a new private directory, locked until the process exits and removed then."""
    from filelock import FileLock

    with suppress(IndexError):
        process_id, root, _ = _directories[-1]
        if process_id == os.getpid() and root.parent == Path(tempfile.gettempdir()) and root.exists():
            return Path(tempfile.mkdtemp(dir=root / "files"))
    root = Path(tempfile.mkdtemp(prefix=_PREFIX))
    lock = FileLock(root / "lock", thread_local=False)
    lock.acquire()
    _directories.append((os.getpid(), root, lock))
    atexit.register(_remove_own_directories)
    (root / "files").mkdir()  # Created under the lock, so a directory that has it and no lock holder is stale.
    return Path(tempfile.mkdtemp(dir=root / "files"))


def _remove_own_directories() -> None:
    for process_id, root, _ in _directories:
        if process_id == os.getpid():
            _remove_directory(root)


def _remove_directory(root: Path) -> None:
    shutil.rmtree(root / "files", ignore_errors=True)  # First, since Windows cannot delete a held lock file.
    shutil.rmtree(root, ignore_errors=True)


def remove_stale_extractions() -> None:
    """Remove the extraction directories of killed processes. The operating system has released their locks."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/files"):
        from filelock import FileLock

        if not directory.parent.is_symlink():
            with suppress(OSError), FileLock(directory.parent / "lock", timeout=0):  # Timeout is an OSError.
                _remove_directory(directory.parent)


@contextmanager
def clean_up_extractions() -> Iterator[None]:
    """For entry points: remove stale extractions now, and this process's own on SIGTERM or SIGHUP."""

    def handle_signal(signal_number: int, frame: object) -> None:
        _remove_own_directories()
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    remove_stale_extractions()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [number for number in signal.Signals if is_main_thread and number.name in ("SIGTERM", "SIGHUP")]
    signals = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in signals:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


def copy_without_pixels(source: IO[bytes], target: IO[bytes], size: int) -> None:
    """Copy a file of ``size`` bytes, leaving a hole instead of a single-frame DICOM image's pixel values."""

    def skip_bytes(byte_count: int) -> None:
        # Slices at one position are duplicates if their bytes are equal, so the hole starts with a checksum of them.
        payload = source.read(byte_count)
        checksum = zlib.crc32(payload).to_bytes(4) if len(payload) > _MAX_OFFSET_TABLE_BYTES else payload
        target.seek(len(payload) - target.write(checksum), os.SEEK_CUR)

    header = source.read(_HEADER_BYTES)
    match = _PIXEL_DATA.search(header)
    if match and not any(marker in header[: match.start()] for marker in _NEEDS_PIXELS):
        source.seek(target.write(header[: match.end()]))
        if (length := int.from_bytes(match[1], "little")) == _UNDEFINED_LENGTH:
            while target.write(item_header := source.read(8)) == 8 and item_header[:4] == _FRAGMENT_TAG:
                skip_bytes(int.from_bytes(item_header[4:], "little"))
        elif match.end() + length <= size:
            skip_bytes(length)
    else:
        target.write(header)
    shutil.copyfileobj(source, target)
    target.truncate(size)
