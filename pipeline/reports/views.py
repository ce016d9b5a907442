"""The report's content for one case (the `render_view` macro in parts.html)."""

from typing import NotRequired, TypedDict

from pipeline.reports.figures import Figure, Legend, estimate_size, halve_resolution

_PREFERRED_MIN_SLICES = 8
_MAX_HALVINGS = 3


class Panel(TypedDict):
    title: str
    pictures: list[Figure]


class Bar(TypedDict):
    label: str
    colour: str
    share: float


class View(TypedDict):
    """JSON data, stored under these keys in an output directory's records until the report is written.

    Attributes:
        slices: The slider's figures, in descending priority.
        panels: Rows of figures, in descending priority.
        legend: Pairs of a colour and its meaning.
        remark: A note on how the figures were rendered.
        widths: The fraction of the vessels' length in each colour of the width map.
    """

    slices: list[Figure]
    panels: list[Panel]
    legend: Legend
    remark: str
    widths: NotRequired[list[Bar]]


def fit_to_size(view: View, max_bytes: int) -> View:
    """Reduce ``view`` to about ``max_bytes``: first by dropping figures, then by lowering their resolution."""
    slices, panels = list(view["slices"]), list(view["panels"])

    def is_too_large() -> bool:
        figures = slices + [figure for panel in panels for figure in panel["pictures"]]
        return sum(map(estimate_size, figures)) > max_bytes

    if not is_too_large():
        return view
    while is_too_large() and len(slices) > _PREFERRED_MIN_SLICES:
        slices.pop()
    while is_too_large() and len(panels) > 1:
        panels.pop()
    for _ in range(_MAX_HALVINGS):
        if is_too_large():
            slices = [halve_resolution(figure) for figure in slices]
            panels = [{**panel, "pictures": list(map(halve_resolution, panel["pictures"]))} for panel in panels]
    while is_too_large() and len(slices) > 1:
        slices.pop()
    remark = " Images are fewer or coarser than by default, so that a report of this many cases opens quickly."
    return {**view, "slices": slices, "panels": panels, "remark": view["remark"] + remark}
