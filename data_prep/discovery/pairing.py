"""Classifying files as images or labels, and pairing each label with its image."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import permutations
from pathlib import Path, PurePath

import numpy as np

from data_prep.discovery import words
from data_prep.discovery.candidates import CONTOUR_REASON, CaseCandidate
from data_prep.discovery.choices import LabelCandidate, has_suffix
from data_prep.discovery.files import FileIndex
from data_prep.discovery.mask_detection import is_mask, is_overlay
from data_prep.errors import InputError
from data_prep.io.photos import read_pixels
from data_prep.io.volumes import read_volume
from data_prep.options import Options
from data_prep.utils.filenames import get_stem, is_segmentation, is_volume

_MAX_COMPRESSED_MASK_BYTES = 4 << 20
_MAX_DECODED_FILES_PER_PATTERN = 6
_MAX_SAME_STEM_COUNT = 6  # More files with one stem are named after their role, and belong to different cases.

type ImageKey = Path | CaseCandidate  # An image file, a DICOM slice or a whole series.


class Pairing:
    """Classifies non-DICOM files as images, overlays or label candidates.

    A file is a label if it is in a label directory, or if its name is an image's name plus a suffix, or if its
    name has a word such as ``mask``. Where the name is ambiguous, a few files of each naming pattern are decoded.

    Args:
        known_labels: Files that the user has specified as labels.
        known_images: Files that are images regardless of their names.

    Attributes:
        images: The files that are images.
        candidates: The label candidates of each image.
        orphans: The labels that have no image.
        unconfirmed: The files classified as labels by content alone, and that no name links to an image.
    """

    def __init__(
        self,
        index: FileIndex,
        files: Sequence[Path],
        series: Sequence[CaseCandidate] = (),
        known_labels: Collection[Path] = (),
        known_images: Collection[Path] = (),
    ) -> None:
        self._index = index
        self._relative_paths = index.relative_paths
        self._known_labels = known_labels
        self._class_cache: dict[object, bool] = {}
        self._by_name: dict[tuple[tuple[str, ...], str], list[ImageKey]] = defaultdict(list)
        self._by_identity: dict[tuple[str | None, tuple[str, ...]], list[ImageKey]] = defaultdict(list)
        self._by_stem: dict[str, list[ImageKey]] = defaultdict(list)
        self._by_ancestor: dict[tuple[object, bool], list[ImageKey]] = defaultdict(list)
        self._by_pattern: dict[str, list[Path]] = defaultdict(list)
        self._overlays: set[Path] = set()
        self.images: list[Path] = []
        self.candidates: dict[ImageKey, list[LabelCandidate]] = defaultdict(list)
        self.orphans: list[Path] = []
        self.unconfirmed: set[Path] = set()
        parents = {index.relative_paths[path].parent for path in files} | {case.relative_path for case in series}
        directories = {directory for parent in parents for directory in (parent, *parent.parents)}
        self._image_parents = {path.parent for path in directories if words.is_image_directory(path.name)}
        for path in files:
            self._by_pattern[self._get_pattern(path)].append(path)
        self._stem_counts = Counter((path.parent, get_stem(path)) for path in files)
        self._has_series = bool(series)
        # A directory such as "segmentation" that contains every file is the project root, not a label directory.
        self._trusts_directories = self._has_series or not all(self._get_label_directory(path)[1] for path in files)
        for case in series if files else ():
            self._index_image(case, case.relative_path.parent, case.stem, is_3d=True)
            if case.patient:
                self._by_stem[case.patient.casefold()].append(case)
            for path in set(case.files):
                self._by_name[_get_path_key(index.relative_paths[path].parent), get_stem(path).casefold()].append(path)
        self._find_same_stem_overlays([path for path in files if not is_volume(path)], known_images)
        # Likely images first, and short names before long ones, so that each label finds its image indexed.
        labels = []
        order = {path: (path not in known_images and self._count_hints(path), len(get_stem(path))) for path in files}
        for path in sorted(files, key=order.__getitem__):
            if path not in known_images and self._is_label(path):
                labels.append(path)
            else:
                self.images.append(path)
                case = CaseCandidate.from_file(path, index)
                self._index_image(path, case.relative_path.parent, case.stem, is_3d=is_volume(path))
        for path in labels:
            self._attach_label(path)
        self._attach_by_number([path for path in self.orphans if path in known_labels])

    def _index_image(self, image: ImageKey, directory: PurePath, name: str, *, is_3d: bool) -> None:
        self._by_name[_get_path_key(directory), name.casefold()].append(image)
        self._by_identity[words.infer_split(directory), words.extract_identity(*directory.parts, name)].append(image)
        self._by_stem[name.casefold()].append(image)
        for ancestor in (directory / name, directory, *directory.parents, _get_path_key(directory)):
            self._by_ancestor[ancestor, is_3d].append(image)

    def _get_pattern(self, path: Path) -> str:
        return re.sub(r"\d+", "", str(self._relative_paths[path]))

    def _get_case(self, image: ImageKey) -> CaseCandidate:
        return image if isinstance(image, CaseCandidate) else CaseCandidate.from_file(image, self._index)

    def _get_label_directory(self, path: Path) -> tuple[PurePath | None, bool]:
        """The label directory above ``path``, and whether its name proves it one (being beside ``images`` does not)."""
        likely_directory, is_certain = None, True
        for directory in self._relative_paths[path].parents:
            if words.is_label_directory(directory.name):
                return directory, is_certain
            if words.is_image_directory(directory.name):
                if not words.is_label_directory(directory.parent.name):
                    break
                is_certain = False
            elif directory.name and (
                directory.parent in self._image_parents or words.contains_word(directory.name, words.LABEL)
            ):
                likely_directory = likely_directory or directory
        return likely_directory, False

    def _count_hints(self, path: Path) -> int:
        return (
            (path in self._known_labels or self._get_label_directory(path)[0] is not None)
            + words.contains_word(get_stem(path), words.LABEL)
            + words.contains_word(str(self._relative_paths[path]), words.PREVIEW)
        )

    def _is_label(self, path: Path) -> bool:
        """Whether a file is a mask or an overlay."""
        directory, is_certain = self._get_label_directory(path)
        if path in self._known_labels or path in self._overlays or is_segmentation(path):
            return True
        images, suffix = self._match_suffix(path, directory)
        if not is_volume(path) and self._is_named_overlay(path, images):
            self._overlays.add(path)
            return True
        if (is_certain and self._trusts_directories) or (images and words.contains_word(suffix, words.LABEL)):
            return True
        if images and (suffix or directory):
            pattern = directory and directory.name, suffix, path.suffix
            return self._detect_mask(path, pattern) or self._detect_overlay(path, images[0], pattern)
        if words.contains_word(f"{get_stem(path)} {directory.name if directory else ''}", words.LABEL):
            return bool(self._match_identity(path, directory)) or self._detect_mask(path, self._get_pattern(path))
        # Beside DICOM, a volume is more often a label than a scan. So is the second file of one name.
        if (self._has_series and is_volume(path)) or self._stem_counts[path.parent, get_stem(path)] > 1:
            is_label = self._detect_mask(path, self._get_pattern(path), has_hint=is_volume(path))
        else:
            is_label = (
                len(self._by_pattern) > 1
                and _can_be_mask(path)
                and self._detect_mask(path, self._get_pattern(path), has_hint=False)
            )
        if is_label:
            self.unconfirmed.add(path)
        return is_label

    def _find_same_stem_overlays(self, paths: Sequence[Path], known_images: Collection[Path]) -> None:
        """Compare the 2D images that share a stem, regardless of their directories' names."""
        groups = defaultdict(list)
        for path in paths:
            if path not in self._known_labels and not (self._get_label_directory(path)[1] and self._trusts_directories):
                groups[get_stem(path).casefold()].append(path)
        for group in groups.values():
            for pair in permutations(group if len(group) <= _MAX_SAME_STEM_COUNT else (), 2):
                patterns = tuple((re.sub(r"\d+", "", str(path.parent)), path.suffix) for path in pair)
                if patterns[0] != patterns[1] and pair[0] not in known_images:
                    self._detect_overlay(pair[0], pair[1], patterns)

    def _is_named_overlay(self, path: Path, images: Sequence[ImageKey]) -> bool:
        names = [*self._relative_paths[path].parent.parts, get_stem(path)]
        if not words.contains_word(" ".join(names), words.PREVIEW):
            return False
        if words.is_overlay_name(names[-1]):
            return True
        images = images or self._match_stem(path)[0] or self._match_prefix(path, None)[0] or self._match_nearest(path)
        path_words = set(words.split_words(" ".join(names)))
        return any(
            path_words.difference(words.split_words(str(self._get_case(image).relative_path))) & words.PREVIEW
            for image in images
        )

    def _decode_file(self, path: Path) -> np.ndarray | None:
        try:
            self._index.extract_file(path)
            return read_volume(path).array if is_volume(path) else read_pixels(path)[0]
        except InputError:
            return None  # Treat it as an image, which is rejected with its name; a label could be skipped silently.

    def _detect_mask(self, path: Path, pattern: object, *, has_hint: bool = True) -> bool:
        """One image, or else two masks, classify all files of a ``pattern``. A blank file is inconclusive."""
        if pattern not in self._class_cache:
            files = self._by_pattern[self._get_pattern(path)]
            mask_count, has_blank = 0, False
            for sample in dict.fromkeys([path, *files[:: -1 - len(files) // _MAX_DECODED_FILES_PER_PATTERN]]):
                if (array := self._decode_file(sample)) is None:
                    continue
                has_image_hint = words.is_in_image_directory(sample)
                is_match = is_mask(array, is_volume=is_volume(sample), has_hint=has_hint, has_image_hint=has_image_hint)
                mask_count, has_blank = mask_count + bool(is_match), has_blank or is_match is None
                if is_match is False or mask_count == 2:
                    self._class_cache[pattern] = bool(is_match)
                    break
            else:
                return bool(mask_count) or (has_blank and has_hint)
        return self._class_cache[pattern]

    def has_mask_content(self, path: Path) -> bool:
        """Whether this file itself is a mask or blank, regardless of the other files of its pattern."""
        return (array := self._decode_file(path)) is not None and is_mask(array, is_volume=is_volume(path)) is not False

    def _detect_overlay(self, path: Path, image: ImageKey, pattern: object) -> bool:
        key = "overlay", pattern
        if key not in self._class_cache and isinstance(image, Path) and not is_volume(path):
            overlay, original = self._decode_file(path), self._decode_file(image)
            if overlay is not None and original is not None and (is_match := is_overlay(overlay, original)) is not None:
                self._class_cache[key] = is_match
        if self._class_cache.get(key):
            self._overlays.add(path)
        return path in self._overlays

    def _strip_label_directory(self, path: Path, directory: PurePath | None) -> PurePath:
        parent = self._relative_paths[path].parent
        if directory is None:
            return parent
        return directory.parent / (words.infer_split(PurePath(directory.name)) or "") / parent.relative_to(directory)

    def _match_suffix(self, path: Path, directory: PurePath | None) -> tuple[list[ImageKey], str]:
        key = _get_path_key(self._strip_label_directory(path, directory))
        splits = split_suffixes(get_stem(path))
        return _find_first(path, ((self._by_name.get((key, name.casefold())), rest) for name, rest in splits))

    def _match_prefix(self, path: Path, directory: PurePath | None) -> tuple[list[ImageKey], str]:
        key = _get_path_key(self._strip_label_directory(path, directory))
        parts = split_suffixes(get_stem(path))
        splits = [(rest[1:].casefold(), prefix) for prefix, rest in parts if not re.search(r"\d", prefix)]
        return _find_first(path, ((self._by_name.get((key, name)), prefix) for name, prefix in reversed(splits)))

    def _match_stem(self, path: Path) -> tuple[list[ImageKey], str]:
        """The images in any directory after which the label, or else its directory, is named."""
        splits = [*split_suffixes(get_stem(path)), (self._relative_paths[path].parent.name, get_stem(path))]
        if not (self._get_label_directory(path)[0] or path in self._known_labels):
            splits = [(name, rest) for name, rest in splits if not words.is_generic(name)]
        elif words.is_generic(splits[-1][0]):
            splits.pop()
        return _find_first(path, ((self._by_stem.get(name.casefold()), rest) for name, rest in splits))

    def _match_identity(self, path: Path, directory: PurePath | None) -> list[ImageKey]:
        parent = self._strip_label_directory(path, directory)
        key = words.infer_split(parent), words.extract_identity(*parent.parts, get_stem(path))
        return _filter_by_dimensions(path, self._by_identity.get(key, ()))

    def _match_nearest(self, path: Path) -> list[ImageKey]:
        """The only image in the label's directory, in the matching image directory, or beside the label directory."""
        directory, parent = self._get_label_directory(path)[0], self._relative_paths[path].parent
        keys: list[PurePath | tuple[str, ...]] = [parent]
        if directory:
            keys.append(_get_path_key(self._strip_label_directory(path, directory)))
            if directory.parent.name or not re.search(r"\d", str(parent.relative_to(directory))):
                keys.append(directory.parent)
        images = next(filter(None, (self._by_ancestor.get((key, is_volume(path))) for key in keys)), [])
        if len(images) != 1 or words.is_generic((case := self._get_case(images[0])).stem):
            return images if len(images) == 1 else []
        # Where images are named by case, a label with a different name belongs to another case.
        label_id, image_id = ("".join(words.extract_identity(name)) for name in (get_stem(path), case.stem))
        if directory and "".join(words.extract_identity(directory.parent.name)) == image_id:
            return images  # The directory belongs to this case.
        is_in_image_directory = words.is_image_directory(case.relative_path.parent.name)
        if directory and label_id and (re.search(r"\d", label_id) or is_in_image_directory):
            return []
        is_other_number = label_id not in ("", image_id) and re.sub(r"\d", "", label_id) == re.sub(r"\d", "", image_id)
        return [] if is_other_number and not is_segmentation(path) else images  # Slicer numbers its segmentations.

    def _attach_label(self, path: Path) -> None:
        directory = self._get_label_directory(path)[0]
        images, suffix = self._match_suffix(path, directory)
        if not images and len(matches := self._match_identity(path, directory)) == 1:
            images = matches
            suffix = "_".join(word for word in words.split_words(get_stem(path)) if word in words.LABEL)
        if not images:
            images, suffix = self._match_stem(path)
            images = self._select_by_directory(path, images)
        if not images:
            images, suffix = self._match_prefix(path, directory)
        is_linked = bool(images)
        if not images:
            images, suffix = self._match_nearest(path), get_stem(path)
            # Beside image.png, or p1/p1.png, a file belongs to that case. Beside any other photo it may be a case too.
            is_linked = any(
                is_volume(path) or words.is_generic(case.stem) or case.stem == case.relative_path.parent.name
                for case in map(self._get_case, images)
            )
        if is_linked:
            self.unconfirmed.discard(path)
        for image in images:
            case = self._get_case(image)
            image_names = {name.casefold() for name in (*case.relative_path.parts, case.stem, case.patient)}
            parts = [part for part in self._relative_paths[path].parent.parts if part.casefold() not in image_names]
            self.candidates[image].append(LabelCandidate(path, "/".join(parts), suffix))
        if path in self._overlays:
            is_contour = words.contains_word(f"{path.parent.name} {get_stem(path)}", words.CONTOUR)
            is_drawing = is_contour and self._detect_mask(path, ("contour", suffix), has_hint=False)
            self._index.skip_file(path, CONTOUR_REASON if is_drawing else "an overlay or preview")
        elif not images:
            self.orphans.append(path)

    def _attach_by_number(self, labels: Sequence[Path]) -> None:
        """Pair user-specified labels with the unlabelled images that have the same numbers: ``x1`` and ``y1``."""
        images, label_counts = defaultdict(list), Counter(map(_extract_numbers, labels))
        for image in self.images if labels else ():
            images[_extract_numbers(image)].append(image)
        for path in labels:
            matches = _filter_by_dimensions(path, images[numbers]) if (numbers := _extract_numbers(path)) else []
            if len(matches) == label_counts[numbers] == 1 and not self._has_known_label(matches[0]):
                self.candidates[matches[0]].append(LabelCandidate(path, path.parent.name, ""))
                self.orphans.remove(path)

    def _has_known_label(self, image: ImageKey) -> bool:
        return any(candidate.path in self._known_labels for candidate in self.candidates.get(image, ()))

    def _select_by_directory(self, path: Path, images: list[ImageKey]) -> list[ImageKey]:
        """Of images that share a name, the one whose directory names best match the label's. Empty on a tie."""
        label_words = set(words.extract_identity(*self._relative_paths[path].parent.parts))
        directories = [self._get_case(image).relative_path.parent for image in images]
        scores = [len(label_words.intersection(words.extract_identity(*directory.parts))) for directory in directories]
        if len(images) > 1 and scores.count(max(scores)) > 1:
            return []
        return [images[scores.index(max(scores))]] if images else []

    def filter_candidates(self, selected_labels: set[Path], options: Options) -> dict[ImageKey, list[LabelCandidate]]:
        """The candidates that match ``--label-suffix`` and ``--labels``, which selects ``selected_labels``."""
        directory_name = PurePath(options.labels or "").name.casefold()
        remaining = {}
        for image, group in self.candidates.items():
            if options.labels:  # A file directly in that directory takes precedence over those in its subdirectories.
                group = [mask for mask in group if mask.path in selected_labels]
                group = [mask for mask in group if PurePath(mask.directory).name.casefold() == directory_name] or group
            if options.label_suffix is not None:
                group = [mask for mask in group if has_suffix(mask.path, mask.suffix, options.label_suffix)]
            else:
                group = [mask for mask in group if mask.path not in self._overlays]
            if directory_name != "original":
                drafts = [mask for mask in group if _is_monai_label_draft(mask.path)]
                for draft in drafts:
                    self._index.skip_file(draft.path, "a draft; labels/final is used")
                group = [mask for mask in group if mask not in drafts]
            remaining[image] = group
        return remaining


def split_suffixes(name: str) -> list[tuple[str, str]]:
    """Every split of ``name`` into an image's name plus a suffix, shortest suffix first."""
    starts = [match.start() for match in re.finditer(r"[_\-. ]|(?<=\d)(?=[A-Za-z]{2})", name) if match.start()]
    return [(name[:start], name[start:]) for start in (len(name), *reversed(starts))]


@lru_cache(1024)
def _get_path_key(directory: PurePath) -> tuple[str, ...]:
    """A key that an image's directory and its label's share: ``imagesTr/a`` and ``train/a`` are equal."""
    parts = (part for part in directory.parts if not words.is_image_directory(part) and part not in words.SPLITS)
    return words.infer_split(directory) or "", *map(str.casefold, parts)


def _filter_by_dimensions(label: Path, images: Iterable[ImageKey]) -> list[ImageKey]:
    """A volume labels a volume or a series, and a 2D mask labels a photo or a slice."""
    matches = (image for image in images if (isinstance(image, CaseCandidate) or is_volume(image)) == is_volume(label))
    return list(dict.fromkeys(matches))


def _find_first(label: Path, splits: Iterable[tuple[list[ImageKey] | None, str]]) -> tuple[list[ImageKey], str]:
    """The first pair of images and suffix that has an image of the label's kind."""
    matches = ((_filter_by_dimensions(label, images), suffix) for images, suffix in splits if images)
    return next((match for match in matches if match[0]), ([], ""))


def _extract_numbers(path: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", get_stem(path))))


def _can_be_mask(path: Path) -> bool:
    """Whether a file with no hint in its name is worth decoding. Masks compress well, and are rarely JPEG."""
    if path.suffix.lower() in (".gz", ".png"):
        return path.exists() and path.stat().st_size < _MAX_COMPRESSED_MASK_BYTES
    return path.suffix.lower() not in (".jpg", ".jpeg")


def _is_monai_label_draft(path: Path) -> bool:
    """MONAI Label saves a model's output in ``labels/original``, and what a person submits in ``labels/final``."""
    return path.parts[-3:-1] == ("labels", "original") and path.parent.with_name("final").is_dir()
