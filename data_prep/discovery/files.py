"""Listing a source's files, including those inside zips."""

import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from data_prep.case import SkippedFile, restore_archive_names
from data_prep.dataset import is_dataset
from data_prep.discovery.archives import copy_without_pixels, create_extraction_directory
from data_prep.errors import InputError
from data_prep.utils.filenames import get_natural_sort_key, is_raster_image, is_volume
from data_prep.utils.storage import OUTPUT_MARKER

if TYPE_CHECKING:
    from data_prep.discovery.candidates import CaseCandidate

_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"}
_RAW_SUFFIXES = (".raw", ".zraw", ".raw.gz")
_DEFERRED_SUFFIXES = (*_RAW_SUFFIXES, ".pdf")


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def walk_directory(root: Path, skipped_files: list[SkippedFile]) -> list[Path]:
    """The files under ``root``, except hidden files and directories that dualclaw wrote."""
    files: list[Path] = []

    def walk_subtree(directory: Path, ancestors: frozenset[Path]) -> None:
        if (resolved_path := directory.resolve()) in ancestors:  # A symlink cycle.
            return
        try:
            with os.scandir(directory) as listing:
                entries = sorted(listing, key=lambda entry: get_natural_sort_key(entry.name))
        except OSError as error:
            raise InputError(f"{directory} cannot be listed ({error.strerror}). Check its permissions.") from error
        for entry in entries:
            path = directory / entry.name
            if _is_ignored(entry.name):
                continue
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():  # A broken symlink is rejected when it is read.
                    files.append(path)
            elif os.path.exists(path / OUTPUT_MARKER) or is_dataset(path):  # noqa: PTH110 (Path.exists may raise)
                skipped_files.append(SkippedFile(str(path), "written by dualclaw"))
            else:
                walk_subtree(path, ancestors | {resolved_path})

    walk_subtree(root, frozenset())
    return files


class FileIndex:
    """The files of a source. A zip counts as a directory, and stays extracted until the process exits.

    Args:
        headers_only: From zips, extract DICOM without pixel values, and other images only on ``extract_file``.

    Attributes:
        relative_paths: For each file, its path relative to the source.
        archive_names: Maps each extraction directory to its archive's path.
        channels: The channel number of each image whose name ends in one, as nnU-Net's do.
        excluded: The candidates that ``--series`` or ``--modality`` exclude.
        unused_annotations: Annotation files that label nothing, each with the cause and the remedy.
    """

    def __init__(self, *, headers_only: bool = False) -> None:
        self.relative_paths: dict[Path, PurePath] = {}
        self.archive_names: dict[str, str] = {}
        self.skipped_files: list[SkippedFile] = []
        self.corrupt_archives: list[tuple[Path, str]] = []
        self.channels: dict[Path, int] = {}
        self.excluded: list[CaseCandidate] = []
        self.unused_annotations: dict[Path, str] = {}
        self._checksums: dict[Path, int] = {}
        self._headers_only = headers_only
        self._deferred: dict[Path, tuple[Path, zipfile.ZipInfo]] = {}

    def add_source(self, source: Path, prefix: PurePath) -> list[Path]:
        """Add a file, a zip or a directory under the relative directory ``prefix``. Return the added files."""
        if source.is_dir():
            new_paths = {path: prefix / path.relative_to(source) for path in walk_directory(source, self.skipped_files)}
        elif source.suffix.lower() == ".zip":
            new_paths = self._extract_archive(source, prefix)
        else:
            new_paths = {source: prefix / source.name}
        for archive in [path for path in new_paths if path.suffix.lower() == ".zip"]:
            directory = new_paths.pop(archive).with_suffix("")
            if archive.with_suffix("").is_dir():
                self.skip_file(archive, "a zip that is already extracted beside it")
                continue
            try:
                new_paths |= self._extract_archive(archive, directory)
            except InputError as error:
                self.corrupt_archives.append((archive, str(error)))
        self.relative_paths |= new_paths
        return list(new_paths)

    def skip_file(self, path: Path, reason: str) -> None:
        self.skipped_files.append(SkippedFile(str(path), reason))

    def format_path(self, text: object) -> str:
        """Format a path, or a message with paths, with archive paths instead of extraction directories."""
        return restore_archive_names(str(text), self.archive_names)

    def get_stamp(self, path: Path) -> tuple[object, ...]:
        """The name, size and mtime (CRC in a zip), which change with the file but not with its location."""
        try:
            status = path.stat()
        except OSError:
            return (path.name,)
        return path.name, status.st_size, self._checksums.get(path, status.st_mtime_ns)

    def extract_file(self, path: Path) -> Path:
        """Return ``path`` once it holds its content, along with the raw data that a detached header may name."""
        for target in (path, *(path.with_suffix(suffix) for suffix in _RAW_SUFFIXES)):
            if entry := self._deferred.pop(target, None):
                with self._open_archive(entry[0]) as archive, archive.open(entry[1]) as data, target.open("wb") as file:
                    shutil.copyfileobj(data, file)
        return path

    @contextmanager
    def _open_archive(self, archive: Path) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(archive) as zip_file:
                yield zip_file
        except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
            cause = "it needs a password" if "password" in str(error) else self.format_path(error)
            raise InputError(
                f"{self.format_path(archive)} cannot be extracted ({cause}). Copy it again, or extract it manually."
            ) from error

    def _extract_archive(self, archive: Path, prefix: PurePath) -> dict[Path, PurePath]:
        destination = create_extraction_directory()
        self.archive_names[str(destination)] = self.format_path(archive)
        new_paths = {}
        with self._open_archive(archive) as zip_file:
            size = sum(member.file_size for member in zip_file.infolist())
            if size > shutil.disk_usage(destination).free and not self._headers_only:
                raise OSError(f"its {size / 1e9:.1f} GB do not fit into {destination.parents[2]}")
            members = [(_sanitize_path(info.filename), info) for info in zip_file.infolist() if not info.is_dir()]
            output_directories = {path.parent for path, _ in members if path.name == OUTPUT_MARKER}
            for path, member in sorted(members, key=lambda pair: get_natural_sort_key(pair[0])):
                if not path.parts or any(map(_is_ignored, path.parts)) or output_directories.intersection(path.parents):
                    continue
                target = destination / path
                target.parent.mkdir(parents=True, exist_ok=True)
                with zip_file.open(member) as stream, target.open("xb") as file:
                    if not self._headers_only or path.suffix.lower() == ".zip":
                        shutil.copyfileobj(stream, file)
                    elif is_volume(path) or is_raster_image(path) or path.name.lower().endswith(_DEFERRED_SUFFIXES):
                        self._deferred[target] = archive, member
                        file.truncate(member.file_size)
                    else:
                        copy_without_pixels(stream, file, member.file_size)
                new_paths[target] = prefix / path
                self._checksums[target] = member.CRC
        return new_paths


def _sanitize_path(name: str) -> PurePath:
    """Convert a member's name to a relative path that cannot escape its parent directory on any platform."""
    return PurePath(*(part.replace(":", "_") for part in re.split(r"[/\\]", name) if part.strip(". ")))
