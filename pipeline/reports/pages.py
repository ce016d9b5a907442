"""Self-contained HTML pages that work offline.

A page is a template that extends ``page.html``, fills its ``content`` block, and may import the macros of
``parts.html``. All values are escaped.
"""

import math
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.utils.storage import write_atomically

if TYPE_CHECKING:
    from jinja2 import Environment

_TEMPLATES = Path(__file__).with_name("templates")
# Unit suffixes of column names. A suffix precedes any shorter one that it ends with.
_UNITS = {
    "per_mm2": "per mm²",
    "per_mpx": "per megapixel",
    "per_mm": "mm/mm²",
    "per_px": "px/px²",
    "mm2": "mm²",
    "px2": "px²",
    "ml": "mL",
    "mm": "mm",
    "px": "px",
    "hu": "HU",
    "voxels": "voxels",
}
_WORDS = {"sd": "SD", "r": "R", "a": "A", "s": "S", "iou": "IoU", "f1": "F1"}
_HEADINGS = {
    "hausdorff95": "95% Hausdorff distance",
    "lesions_false": "False lesions",
    "cl_dice": "clDice",
    "area_density": "Area covered by vessels",
    "wide_share": "Length that is wide",
    "dice_where_present": "Dice where a label is present",
}
_PERCENTAGES = ("area_density", "wide_share")


def write_page(path: Path, template: Path | str, *, title: str, **content: Any) -> None:
    """Render one of this package's templates, by name, or any other by its path."""
    template = _TEMPLATES / template
    chunks = _get_environment(template.parent).get_template(template.name).generate(title=title, **content)
    with write_atomically(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(chunks)


def format_heading(column: str) -> str:
    """Format a column name for display: ``width_p90_mm`` becomes "Width, 90th percentile (mm)"."""
    if column in _HEADINGS:
        return _HEADINGS[column]
    column, _, label = column.partition(":")
    unit = next((unit for unit in _UNITS if column.endswith(f"_{unit}")), "")
    words = " ".join(_WORDS.get(word, word) for word in column.removesuffix(f"_{unit}").split("_"))
    words = re.sub(r" p(\d\d)$", r", \1th percentile", re.sub(r"^largest ", "largest lesion: ", words))
    words = re.sub(r"^width (mean|median)$", r"\1 width", words.replace("dice", "Dice"))
    words = words[:1].upper() + words[1:]
    return words + (f", {label}" if label else "") + (f" ({_UNITS[unit]})" if unit else "")


def format_value(value: Any, column: str = "") -> str:
    """Format a value for display. Floats get about three significant digits."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if column in _PERCENTAGES:
        return f"{value:.1%}"
    if column == "tortuosity":
        return f"{value:.3f}"
    if isinstance(value, float):
        decimals = 0 if abs(value) >= 100 or not value else 2 - math.floor(math.log10(abs(value)))
        return f"{value:,.{max(0, min(decimals, 8))}f}".replace(",", "\N{NARROW NO-BREAK SPACE}")
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    return str(value)


@cache
def _get_environment(directory: Path) -> Environment:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader([directory, _TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(heading=format_heading, format_value=format_value)
    environment.globals["asset"] = lambda name: (_TEMPLATES / name).read_text(encoding="utf-8")
    return environment
