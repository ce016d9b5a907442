"""Distinguishing a directory of windowed slices from a directory of photos."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from data_prep.discovery import words
from data_prep.discovery.candidates import CaseCandidate
from data_prep.discovery.files import FileIndex
from data_prep.errors import InputError
from data_prep.io.photos import open_image
from data_prep.options import Options
from data_prep.utils.filenames import get_stem, is_volume

_MIN_SLICE_COUNT = 8


def group_images(images: Sequence[Path], index: FileIndex, options: Options) -> list[CaseCandidate]:
    """Build a candidate for each volume, each stack of slices and each remaining 2D image."""
    directories: dict[PurePath, list[Path]] = defaultdict(list)
    for path in images:
        if not is_volume(path):
            directories[index.relative_paths[path].parent].append(path)
    patient_directories = {directory for directory in directories if re.search(r"\d", str(directory))}
    cases = [CaseCandidate.from_file(path, index) for path in images if is_volume(path)]
    for directory, image_files in directories.items():
        numbered = [path for path in image_files if re.search(r"\d", get_stem(path))]
        unnumbered = [path for path in image_files if not re.search(r"\d", get_stem(path))]
        name = directory.name or image_files[0].absolute().parent.name
        if options.modality or options.expect == "slices":
            is_stack = options.modality != "photo" and len(numbered) > 1
        elif words.contains_word(name, words.PHASE - {"phase"}):
            is_stack = len(numbered) > 1
        else:
            # Greyscale photos are numbered too, so a stack needs further evidence that the directory is one scan.
            is_patient = directory in patient_directories and not words.is_generic(name)
            is_cohort = is_patient and len(patient_directories) > 1 and len(numbered) >= _MIN_SLICE_COUNT
            has_hint = words.contains_word(name, {"ct", "mr", "mri", "slices"})
            may_be_scan = has_hint or (is_cohort and options.expect != "photo")
            is_stack = may_be_scan and _is_uniform_greyscale(numbered, index)
        if is_stack:
            cases.append(build_stack(numbered, directory))
        cases += [CaseCandidate.from_file(path, index) for path in (unnumbered if is_stack else image_files)]
    return cases


def build_stack(image_files: Sequence[Path], relative_path: PurePath) -> CaseCandidate:
    numbers = {path: [int(number) for number in re.findall(r"\d+", get_stem(path))] for path in image_files}
    case = CaseCandidate("slices", sorted(image_files, key=numbers.__getitem__), relative_path, modality="slices")
    patterns = {re.sub(r"\d+", "", path.name).casefold() for path in image_files}
    if len(patterns) > 1 or len(set(map(tuple, numbers.values()))) < len(image_files):
        case.rejection = (
            f"The images in {case.path} are not one numbered sequence, so they cannot be stacked as slices. "
            "Keep one scan in each directory, or give --modality photo."
        )
    return case


def _is_uniform_greyscale(image_files: Sequence[Path], index: FileIndex) -> bool:
    if len(image_files) < 2 or len({re.sub(r"\d+", "", path.name) for path in image_files}) > 1:
        return False
    formats = set()
    for path in (image_files[0], image_files[len(image_files) // 2], image_files[-1]):
        try:
            with open_image(index.extract_file(path)) as image:
                formats.add((image.mode, image.size))
        except InputError:
            continue  # Rejected when it is read, as a photo or as a slice.
    return len(formats) == 1 and formats.pop()[0] in ("L", "I;16", "I")
