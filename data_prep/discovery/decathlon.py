"""The conventions of Decathlon and nnU-Net directories: ``dataset.json``, and channel numbers in file names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from data_prep.discovery.candidates import CaseCandidate
from data_prep.discovery.files import FileIndex
from data_prep.errors import InputError
from data_prep.utils.filenames import format_list, get_stem
from data_prep.utils.storage import read_json

_IMAGE_DIRECTORIES, _LABEL_DIRECTORIES = ("imagesTr", "imagesTs"), ("labelsTr", "labelsTs")


class DatasetDescription(NamedTuple):
    """What a ``dataset.json`` declares. Only nnU-Net's has ``channel_names``, and its images have channel numbers."""

    label_names: dict[int, str]
    channels: list[str]
    is_nnunet: bool

    @property
    def modality(self) -> str | None:
        name = self.channels[0].casefold() if len(self.channels) == 1 else ""
        return "ct" if name == "ct" else "mr" if re.match(r"mri?\b|t[12]|flair|adc|dwi", name) else None


def read_description(index: FileIndex, *, labelled: bool) -> DatasetDescription:
    """Read the source's ``dataset.json`` files, which must agree on the labels if those are used."""
    paths = [path for path in index.relative_paths if path.name == "dataset.json"]
    descriptions = {index.format_path(path): _parse_file(path, index) for path in paths}
    distinct = list({repr(description): description for description in descriptions.values()}.values())
    for path, description in descriptions.items() if labelled else ():
        if any(name.casefold() == "ignore" for name in description.label_names.values()):
            raise InputError(
                f"{path} has nnU-Net's 'ignore' label, which marks unannotated voxels. Partial annotation is not "
                "supported. Use fully annotated cases only, and remove that label from the file."
            )
        if description.label_names != distinct[0].label_names:
            raise InputError(f"{format_list(list(descriptions))} declare different labels. Convert each separately.")
    if len(distinct) > 1:
        return DatasetDescription(distinct[0].label_names if labelled else {}, [], False)
    return distinct[0] if distinct else DatasetDescription({}, [], False)


def _parse_file(path: Path, index: FileIndex) -> DatasetDescription:
    try:
        content = read_json(path)
        names = {}
        for key, value in content.get("labels", {}).items():
            if isinstance(value, str) and key.isdigit():  # Decathlon: value -> name.
                names[int(key)] = value
            elif not isinstance(value, list):  # nnU-Net: name -> value; a list is a region composed of several values.
                names[int(value)] = key
        channels = [str(name) for name in (content.get("channel_names") or content.get("modality") or {}).values()]
    except (ValueError, TypeError, AttributeError) as error:
        message = f"{index.format_path(path)} is not a valid Decathlon or nnU-Net file ({error}). Fix or remove it."
        raise InputError(message) from error
    names.pop(0, None)
    return DatasetDescription(names, channels, "channel_names" in content)


def find_channel_numbers(index: FileIndex, description: DatasetDescription) -> dict[Path, int]:
    """The images whose names end in a channel number, as opposed to a four-digit case ID."""
    label_stems = {get_stem(path) for path in index.relative_paths.values() if path.parent.name in _LABEL_DIRECTORIES}
    groups: dict[PurePath, dict[Path, int]] = defaultdict(dict)
    for file, path in index.relative_paths.items():
        if path.parent.name in _IMAGE_DIRECTORIES and (match := re.fullmatch(r"(.+)_(\d{4})", get_stem(path))):
            if match[0] in label_stems and not description.is_nnunet:
                return {}
            groups[path.parent / match[1]][file] = int(match[2])
    channels: dict[Path, int] = {}
    may_have_channels = description.is_nnunet or len(description.channels) != 1
    for case_path, numbers in groups.items():
        is_sequence = set(numbers.values()) == set(range(len(set(numbers.values()))))
        if is_sequence and (may_have_channels or case_path.name in label_stems or len(numbers) == 1):
            channels |= numbers
    return channels


def reject_multichannel_cases(cases: Sequence[CaseCandidate], index: FileIndex) -> list[CaseCandidate]:
    """Keep one rejected candidate for each multi-channel case, so that channel 0 is not used as the whole image."""
    references = {case.relative_path.parent / case.stem: case for case in cases if index.channels.get(case.path) == 0}
    for case in cases:
        if index.channels.get(case.path) and (reference := references.get(case.relative_path.parent / case.stem)):
            reference.rejection = f"{case.path} is a second channel, but a case is one image. Keep only one channel."
    return [case for case in cases if not index.channels.get(case.path)]
