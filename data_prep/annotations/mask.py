"""A mask with the identity of its classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from data_prep.annotations.classes import LabelClass, match_classes, renumber_labels
from data_prep.errors import InputError
from data_prep.utils.sampling import find_values

# For each label in order, the aliases that it may have in a file.
type Structures = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Mask:
    """A uint8 mask with the values of its file, and the class of each value.

    Attributes:
        names: The name of each value that the file or its class table declares, even if no voxel has it.
        color_classes: The class of each value that represents a colour.
        values: The values other than 0 that occur.
    """

    array: np.ndarray
    notes: tuple[str, ...] = ()
    names: Mapping[int, str] = field(default_factory=dict)
    color_classes: Mapping[int, LabelClass] = field(default_factory=dict)
    values: list[int] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", find_values(self.array))

    @property
    def classes(self) -> tuple[LabelClass, ...]:
        """The classes that occur."""
        return tuple(self.color_classes.get(value, LabelClass(value, self.names.get(value))) for value in self.values)

    @property
    def is_binary(self) -> bool:
        """Whether it may be a foreground/background mask rather than a label map."""
        return len(self.values) <= 1 and all(label_class.is_binary for label_class in self.classes)

    def to_labels(self) -> np.ndarray:
        """Return the array with 0/255 or one colour as 0/1. Only `map_classes` is consistent across files."""
        return np.minimum(self.array, 1) if self.is_binary and self.values != [1] else self.array

    def map_classes(self, targets: Mapping[int, LabelClass]) -> np.ndarray:
        """Return the array with the labels of ``targets``. See `match_classes`."""
        return renumber_labels(self.array, match_classes(self.classes, targets))


def build_occlusion_error(structure: str) -> InputError:
    return InputError(f"{structure} is fully covered by later structures. Pass --structure for the outer one first.")
