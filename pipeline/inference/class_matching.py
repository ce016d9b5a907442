"""Matching the classes of predictions to those of their references, once for a whole set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.annotations.classes import LabelClass, build_classes, find_label, number_classes, renumber_labels
from data_prep.annotations.mask import Mask
from data_prep.case import Case
from data_prep.dataset import is_dataset, load_dataset
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.filenames import format_list
from pipeline.outputs.records import read_settings

# The class of each value in a mask's array.
type ValueClasses = Mapping[int, LabelClass]


def read_declared_classes(source: Path) -> dict[int, LabelClass]:
    """The class of each stored value, if ``source`` is a prepared data set or lies in an output directory."""
    if is_dataset(source):
        return load_dataset(source).classes
    settings = next(filter(None, map(read_settings, (source, *source.resolve().parents[:2]))), {"labels": ()})
    return build_classes({value: name for name, value in settings["labels"]}, {})


def get_value_classes(mask: Mask, declared: ValueClasses) -> dict[int, LabelClass]:
    """The classes of ``mask``: as ``declared`` for its source, unless the file itself names or colours them."""
    if len(declared) == 1 and mask.values == [255]:  # A single class is written as 0/255.
        declared = {255: next(iter(declared.values()))}
    return {
        item.value: item if item.name or (item.color and not item.is_numbered) else declared.get(item.value, item)
        for item in mask.classes
    }


def select_classes(classes: ValueClasses, structures: Mapping[str, Sequence[str]]) -> dict[int, LabelClass]:
    """Keep only the named classes that are among ``structures``, under the structure's name. Unnamed ones stay."""
    names = {alias.casefold(): name for name, aliases in structures.items() for alias in aliases}
    return {
        value: replace(item, name=names[item.name.casefold()]) if item.name and names else item
        for value, item in classes.items()
        if not (item.name and names) or item.name.casefold() in names
    }


def assign_labels(
    references: Sequence[ValueClasses], predictions: Sequence[ValueClasses]
) -> tuple[dict[int, LabelClass], dict[LabelClass, int], dict[LabelClass, int]]:
    """Number the references' classes from 1, and then the predicted classes that match none of them.

    Returns:
        The class of each label, the label of each reference class, and the label of each predicted class.
    """
    reference, predicted = (
        number_classes([list(classes.values()) for classes in side if classes]) for side in (references, predictions)
    )
    classes, predicted_labels, extra_labels = dict(reference.classes), {}, dict[int, int]()
    is_single_class = len(predicted.classes) == 1
    # A prediction of 1 is a class number, and not just foreground, if the reference has another unnamed number.
    has_unnamed_number = any(not (item.name or item.is_binary) for item in reference.classes.values())
    for member, predicted_label in predicted.labels.items():
        identity = member if is_single_class else predicted.classes[predicted_label]
        is_foreground = is_single_class and not (has_unnamed_number and member == LabelClass(1))
        label = find_label(identity, reference.classes, is_only_class=is_foreground)
        if label is None:
            label = extra_labels.setdefault(predicted_label, len(classes) + 1)
            classes.setdefault(label, predicted.classes[predicted_label])
        predicted_labels[member] = label
    return classes, reference.labels, predicted_labels


class ModelClassMatcher:
    """Reads the references of an evaluation with the labels of ``model_classes``, given their ``declared`` classes."""

    def __init__(self, model_classes: Mapping[int, LabelClass], declared: ValueClasses) -> None:
        self._model_classes, self._declared = model_classes, declared
        self._matched: dict[int, LabelClass] = {}

    def read_label(self, case: Case, scan: Scan) -> Mask:
        mask, label_map = case.read_raw_label(scan), {}
        for value, label_class in get_value_classes(mask, self._declared).items():
            is_only_class = len(mask.values) == 1 and len(self._declared) <= 1
            if (label := find_label(label_class, self._model_classes, is_only_class=is_only_class)) is None:
                raise InputError(
                    f"{case.label_source} has the class {label_class}, which is none of the model's "
                    f"({format_list(list(map(str, self._model_classes.values())))}). "
                    "Map names with --structure NAME=ALIAS."
                )
            # A model's unnamed class accepts any name or colour, but only one in the whole set.
            is_identified = label_class.name or label_class.color
            first_match = self._matched.setdefault(label, label_class) if is_identified else label_class
            if find_label(label_class, {label: first_match}, is_only_class=True) is None:
                raise InputError(
                    f"{case.label_source} has the class {label_class} where other masks have {first_match}, but the "
                    "model has one class for both. Use one name or colour in all masks."
                )
            label_map[value] = label
        return Mask(renumber_labels(mask.array, label_map))


def format_class_name(label_class: LabelClass) -> str:
    """The class's name in ``metrics.csv``."""
    if label_class.color and not (label_class.name or label_class.is_numbered):
        return f"color_{bytes(label_class.color).hex()}"
    return label_class.name or f"label_{label_class.value}"
