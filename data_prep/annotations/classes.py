"""The identity of a class: its name, else its colour, and only then its number.

`number_classes` assigns the labels of a whole data set. `match_classes` maps one mask onto existing classes.

Example:
    >>> numbering = number_classes([mask.classes for mask in reference_masks])
    >>> labels = renumber_labels(prediction.array, match_classes(prediction.classes, numbering.classes))
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.utils.filenames import format_list

type Color = tuple[int, ...]

BINARY_VALUES = (1, 255)
# Colours within this fraction of their RGB norm are merged. A relative limit keeps (1, 0, 0) and (2, 0, 0) distinct.
_MAX_RELATIVE_COLOR_DISTANCE = 0.025
_GENERATED_NAME = re.compile(r"foreground|label_\d+|color_(?P<color>[0-9a-f]{6})")


@dataclass(frozen=True)
class LabelClass:
    """A class as one mask or one data set describes it.

    Attributes:
        value: Its value in the mask's array. For a colour, that is its palette index or else its luminance.
        name: Its name in the file or in a sidecar class table.
        color: Red, green and blue, if it was drawn in a colour other than grey.
        is_numbered: Whether ``value`` identifies it although it has a colour, as in a VOC palette.
        color_tolerance: The Euclidean error of ``color``, where that was estimated from blended pixels.
    """

    value: int
    name: str | None = None
    color: Color | None = None
    is_numbered: bool = False
    color_tolerance: int = 0

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> LabelClass:
        return replace(cls(**fields), color=tuple(fields["color"]) if fields.get("color") else None)

    @property
    def is_identified_by_color(self) -> bool:
        return self.color is not None and not self.is_numbered

    @property
    def is_binary(self) -> bool:
        """Whether, as a mask's only class, it may represent any foreground."""
        return self.value in BINARY_VALUES or self.is_identified_by_color

    def __str__(self) -> str:
        if self.name:
            return repr(self.name)
        return f"colour #{bytes(self.color).hex()}" if self.color and not self.is_numbered else f"value {self.value}"


@dataclass(frozen=True)
class Numbering:
    """The labels 1 to K of a data set.

    Attributes:
        classes: The class of each label. Its ``value`` is the one that predictions are written with.
        labels: The label of each class that occurs in a mask.
        names: The name of each label, generated if the source defines none.
    """

    classes: dict[int, LabelClass]
    labels: dict[LabelClass, int]
    names: dict[int, str]

    @property
    def values(self) -> dict[int, int]:
        return {label: label_class.value for label, label_class in self.classes.items()}

    def get_table(self, classes: Iterable[LabelClass]) -> dict[int, int]:
        """Map each value to its label, for the ``classes`` of a mask that was passed to `number_classes`."""
        return {label_class.value: self.labels[label_class] for label_class in classes}


def compute_luminance(color: Color) -> int:
    """Return Pillow's grey level, but at least 1, since 0 is background."""
    return max(1, (color[0] * 19595 + color[1] * 38470 + color[2] * 7471 + 0x8000) >> 16)


def find_free_value(preferred_value: int, used_values: Collection[int]) -> int:
    for value in (*range(preferred_value, 256), *range(1, preferred_value)):
        if value not in used_values:
            return value
    raise InputError("There are more than 255 classes. Select a subset with --structure.")


def build_classes(
    names: Mapping[int, str], values: Mapping[int, int], colors: Mapping[int, Color] | None = None
) -> dict[int, LabelClass]:
    """Build the class of each label of a model or data set. A generated name is dropped, but may encode a colour."""
    classes = {}
    for label, name in names.items():
        generated = _GENERATED_NAME.fullmatch(name)
        color = tuple(bytes.fromhex(generated["color"])) if generated and generated["color"] else None
        color = (colors or {}).get(label, color)
        classes[label] = LabelClass(values.get(label, label), None if generated else name, color)
    return classes


def match_classes(classes: Sequence[LabelClass], targets: Mapping[int, LabelClass]) -> dict[int, int]:
    """Map the value of each of a mask's ``classes`` to the label of the same class in ``targets``.

    Two classes are compared by the first property that both have, in the order name, colour, value.

    Raises:
        InputError: If a class matches none of ``targets``.
    """
    table = {}
    for label_class in classes:
        label = find_label(label_class, targets, is_only_class=len(classes) == 1)
        if label is None:
            raise InputError(
                f"The mask's class {label_class} is none of the expected classes "
                f"({format_list(list(map(str, targets.values())), 12) or 'none'}). "
                "Name the classes in a classes.txt or labelmap.txt, or map names with --structure NAME=ALIAS."
            )
        table[label_class.value] = label
    return table


def find_label(
    label_class: LabelClass, targets: Mapping[int, LabelClass], *, is_only_class: bool = False
) -> int | None:
    """Apply `match_classes` to one class. Return None if it matches no target."""
    candidates = dict(targets)
    if name := label_class.name:
        for label, target in targets.items():
            if target.name and target.name.casefold() == name.casefold():
                return label
        candidates = {label: target for label, target in candidates.items() if not target.name}
    values = [label_class.value]
    if color := label_class.color:
        if (color_label := _find_color(label_class, candidates)) is not None:
            return color_label
        candidates = {label: target for label, target in candidates.items() if not target.color}
        values += [] if label_class.is_numbered else [compute_luminance(color)]
    for value in values:
        for label, target in candidates.items():
            if target.value == value:
                return label
    if is_only_class and len(targets) == len(candidates) == 1 and (label_class.is_binary or name):
        return next(iter(candidates))
    return None


def _find_color(label_class: LabelClass, targets: Mapping[int, LabelClass]) -> int | None:
    matches = [
        (distance, label)
        for label, target in targets.items()
        if target.color and label_class.color
        if (distance := math.dist(target.color, label_class.color))
        <= max(
            target.color_tolerance,
            label_class.color_tolerance,
            _MAX_RELATIVE_COLOR_DISTANCE * math.hypot(*target.color),
        )
    ]
    return min(matches)[1] if matches else None


@dataclass
class _ClassGroup:
    """The descriptions of one class in different masks, with the number of masks that have each."""

    identity: LabelClass
    members: Counter[LabelClass] = field(default_factory=Counter)

    def count_values(self) -> Counter[int]:
        values: Counter[int] = Counter()
        for member, mask_count in self.members.items():
            if member.is_numbered or not self.identity.is_numbered:
                values[member.value] += mask_count
        return values


def number_classes(masks: Iterable[Sequence[LabelClass]], names: Mapping[int, str] | None = None) -> Numbering:
    """Assign the labels of a data set. The result does not depend on the order of ``masks``.

    Args:
        masks: The classes of each mask.
        names: The name of each value, as defined by the source. Each keeps its label even if no mask has it.

    Raises:
        InputError: If palette order determines a name, and differs between masks.
    """
    masks = list(masks)
    if not masks:
        return Numbering({}, {}, {})
    groups = _group_classes(masks, names or {})
    if len(groups) <= 1 and all(label_class.is_binary for classes in masks for label_class in classes):
        group = groups[0] if groups else _ClassGroup(LabelClass(1))
        identity = replace(group.identity, value=1)
        return Numbering({1: identity}, dict.fromkeys(group.members, 1), {1: identity.name or "foreground"})
    _assign_values(groups, names or {})
    groups_by_label = dict(enumerate(sorted(groups, key=lambda group: group.identity.value), start=1))
    return Numbering(
        {label: group.identity for label, group in groups_by_label.items()},
        {member: label for label, group in groups_by_label.items() for member in group.members},
        {label: _generate_name(group.identity, len(groups)) for label, group in groups_by_label.items()},
    )


def _group_classes(masks: Sequence[Sequence[LabelClass]], names: Mapping[int, str]) -> list[_ClassGroup]:
    counts = Counter(label_class for classes in masks for label_class in classes)
    are_all_binary = all(len(classes) <= 1 for classes in masks) and all(member.is_binary for member in counts)
    groups = [_ClassGroup(LabelClass(value, name)) for value, name in sorted(names.items())]

    def get_priority(entry: LabelClass) -> tuple[object, ...]:
        return (
            not entry.name,
            not entry.color,
            not entry.is_numbered,
            entry.color_tolerance,
            -counts[entry],
            repr(entry),
        )

    for member in sorted(counts, key=get_priority):
        targets = {index: group.identity for index, group in enumerate(groups)}
        if not member.name and not member.color:
            # A number identifies a class only if it is the same in all masks, and never an unnamed colour's luminance.
            targets = {
                index: identity
                for index, identity in targets.items()
                if not identity.color or identity.name or identity.is_numbered
                if not identity.name or identity.value in names or _has_unique_value(groups[index], groups)
            }
        index = find_label(member, targets, is_only_class=are_all_binary and len(groups) == 1 and not member.name)
        if index is None:
            groups.append(_ClassGroup(member, Counter({member: counts[member]})))
            continue
        group = groups[index]
        group.members[member] = counts[member]
        if member.color and not group.identity.color:
            group.identity = replace(member, value=group.identity.value, name=group.identity.name)
        elif member.color and _find_color(member, {0: group.identity}) is None:
            raise InputError(
                f"The class {member} has the colour {member.color} in some masks and {group.identity.color} in others. "
                "Add a labelmap.txt with lines NAME:R,G,B to the directory of the masks."
            )
    return groups


def _has_unique_value(group: _ClassGroup, groups: Sequence[_ClassGroup]) -> bool:
    """Whether ``group`` has the same value in all masks, and no other group has that value."""
    values = group.count_values().keys()
    return len(values) <= 1 and all(other is group or values.isdisjoint(other.count_values()) for other in groups)


def _assign_values(groups: Sequence[_ClassGroup], names: Mapping[int, str]) -> None:
    """Keep each class's value if it is the same in all masks, and resolve collisions."""
    color_groups = [group for group in groups if group.identity.is_identified_by_color]
    are_indices_stable = all(_has_unique_value(group, groups) for group in color_groups)
    used_values: set[int] = set()
    for group in groups:
        identity, value = group.identity, group.identity.value
        if identity.name is None or names.get(value) != identity.name:
            counts = group.count_values()
            value = min(counts, key=lambda candidate: (-counts[candidate], candidate))
            if identity.color and not (identity.name or identity.is_numbered or are_indices_stable):
                value = compute_luminance(identity.color)
        group.identity = replace(identity, value=find_free_value(value, used_values))
        used_values.add(group.identity.value)


def _generate_name(label_class: LabelClass, class_count: int) -> str:
    if label_class.name or class_count == 1:
        return label_class.name or "foreground"
    if label_class.color and not label_class.is_numbered:
        return f"color_{bytes(label_class.color).hex()}"
    return f"label_{label_class.value}"


def renumber_labels(mask: np.ndarray, table: Mapping[int, int]) -> np.ndarray:
    """Replace values by ``table``. ``renumber_labels(prediction, dataset.label_values)`` restores the source's."""
    if all(old == new for old, new in table.items()):
        return mask
    lookup = np.arange(256, dtype=np.uint8)
    lookup[list(table)] = list(table.values())
    return lookup[mask]
