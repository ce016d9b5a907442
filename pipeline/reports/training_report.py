"""The HTML report of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.scan import Scan
from pipeline.reports.figures import ERROR_LEGEND, SLICE_ERROR_LEGEND, Figure, draw_photo
from pipeline.reports.pages import write_page
from pipeline.reports.volume_view import draw_representative_slice


def write_training_report(
    path: Path,
    *,
    plan: Mapping[str, Any],
    history: Mapping[str, Sequence[dict]],
    examples: Sequence[tuple[str, Scan, np.ndarray, np.ndarray]],
    notices: Sequence[str] = (),
) -> None:
    """Write the curves, the plan and figures of validation cases as one file. It shows patients' images.

    Args:
        path: The HTML file to write.
        plan: Settings by name, which may be nested.
        history: ``steps``, each with ``step``, ``seconds``, ``loss`` and ``learning_rate``; and ``validation``, each
            with ``step``, ``seconds`` and ``dice``.
        examples: Each case's name, scan, prediction and reference.
        notices: Lines for the top of the page.
    """
    from pipeline.reports.charts import plot_history, render_data_uri

    steps, validation = history.get("steps", []), history.get("validation", [])
    charts = {
        "Training loss": plot_history(steps, "loss"),
        "Validation Dice": plot_history(validation, "dice"),
        "Learning rate": plot_history(steps, "learning_rate"),
    }
    write_page(
        Path(path),
        "training.html",
        title="Training report",
        notices=notices,
        last_step=steps[-1] if steps else None,
        last_validation=validation[-1] if validation else None,
        charts={name: render_data_uri(chart) for name, chart in charts.items() if chart},
        plan=_flatten_settings(plan),
        figures=[draw_example(*example) for example in examples],
        legend=ERROR_LEGEND if examples and examples[0][1].spatial_dims == 2 else SLICE_ERROR_LEGEND,
    )


def draw_example(name: str, scan: Scan, mask: np.ndarray, reference: np.ndarray) -> Figure:
    """Draw the errors of ``mask`` against ``reference``, on the photo or on a representative slice."""
    if scan.spatial_dims == 2:
        return draw_photo(scan.array, mask, reference, name)
    figure = draw_representative_slice(scan, mask, reference)
    figure["caption"] = f"{name}: {figure['caption'].lower()}"
    return figure


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= (
            _flatten_settings(value, f"{prefix}{name}_") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
        )
    return flat
