"""The options for finding and converting cases."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from data_prep.errors import InputError
from data_prep.utils.options import Option

# (level, width) in HU.
WINDOWS = {
    "soft-tissue": (40.0, 400.0),
    "liver": (60.0, 160.0),
    "lung": (-600.0, 1500.0),
    "bone": (400.0, 1800.0),
    "brain": (40.0, 80.0),
}


def _declare_option(default: Any, option_type: Any, description: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"option": Option(option_type, description, metavar)})


@dataclass(frozen=True)
class Options:
    """The options of ``data_prep convert``, each declared with its default, its type and its help.

    Attributes:
        expect: The modality that a model needs. Unlike ``modality``, it only decides ambiguous scans.
    """

    SELECTION: ClassVar = ("series", "structures", "labels", "label_suffix", "mask_orientation")
    CONVERSION: ClassVar = (*SELECTION, "modality", "test_share", "window", "png", "allow_removal")

    series: str | None = _declare_option(
        None, Any, "use only these DICOM series; TEXT is in the description or the directory name", "NUMBER|UID|TEXT"
    )
    structures: tuple[str, ...] = _declare_option(
        (), tuple[str, ...], "a structure, segment, class or mask file to use as a label; repeat it for more labels"
    )
    labels: Path | str | None = _declare_option(
        None, Any, "the directory of labels, or one label file; none converts only the images", "DIRECTORY"
    )
    label_suffix: str | None = _declare_option(
        None, Any, "what follows an image's name in its label's name, such as _mask", "TEXT"
    )
    modality: str | None = _declare_option(
        None, Literal["ct", "mr", "photo"], "what the files hold, where they do not record it", "ct|mr|photo"
    )
    test_share: float = _declare_option(
        0.2,
        Annotated[float, Meta(ge=0, le=1)],
        "the fraction of patients to hold out, where no splits are given (default: 0.2)",
        "FRACTION",
    )
    pseudonymise: bool = _declare_option(False, bool, "replace IDs and paths; the key goes beside the results")
    png: bool = _declare_option(False, bool, "also write volumes as windowed slices, under png/")
    window: str | None = _declare_option(
        None, str, f"the window for --png: {', '.join(WINDOWS)}, or --window=-50,350", "NAME|LEVEL,WIDTH"
    )
    expect: str | None = None
    allow_removal: bool = _declare_option(False, bool, "convert even if the data set loses many cases or labels")
    mask_orientation: str | None = _declare_option(
        None, Literal["displayed", "stored"], "the pixels of EXIF-rotated photos that masks follow", "displayed|stored"
    )

    def __post_init__(self) -> None:
        for name, option in CONVERT_OPTIONS.items():
            object.__setattr__(self, name, option.convert(name.replace("_", "-"), getattr(self, name)))
        self.parse_window()
        self.parse_aliases()
        if self.labels == "none":
            self.reject_options(["structures", "label_suffix"], "--labels none converts only the images")
        if not self.png:
            self.reject_options(["window"], "it is the window for --png")

    def reject_options(self, names: Iterable[str], cause: str) -> None:
        """Raise ``InputError`` if one of the fields ``names``, which have no effect for ``cause``, was set."""
        for name in names:
            if getattr(self, name) != getattr(Options, name):
                flag = "structure" if name == "structures" else name.replace("_", "-")
                raise InputError(f"--{flag} has no effect: {cause}. Omit it.")

    def parse_aliases(self) -> dict[str, list[str]]:
        """Each label's name, with all the structure names that stand for it."""
        table: dict[str, list[str]] = {}
        for text in self.structures:
            name, _, others = (part.strip() for part in text.partition("="))
            if not name:
                raise InputError(f"--structure {text!r} has no name. Write NAME or NAME=ALIAS,ALIAS.")
            table.setdefault(name, [name]).extend(filter(None, map(str.strip, others.split(","))))
        return table

    def parse_window(self) -> tuple[float, float] | None:
        if self.window is None:
            return None
        if named := WINDOWS.get(self.window.lower().replace("_", "-").replace(" ", "-")):
            return named
        try:
            level, width = map(float, self.window.split(","))
        except ValueError:
            level = width = 0
        if not (0 < width < 1e9 and abs(level) < 1e9):
            raise InputError(
                f"--window must be LEVEL,WIDTH with a positive width, or one of {', '.join(WINDOWS)}, "
                f"but is {self.window!r}."
            )
        return level, width


CONVERT_OPTIONS: dict[str, Option] = {item.name: item.metadata["option"] for item in fields(Options) if item.metadata}
