"""Learning curves, and accuracy against speed."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from pipeline.compare.analysis import RunResult
from pipeline.metrics.case import Row
from pipeline.reports.charts import average_in_bins

_MARKERS = "osD^vP*Xph<>d8H1"
_LOSS_BIN_COUNT = 30


def plot_learning_curves(results: Sequence[RunResult], networks: Sequence[str], *, by_steps: bool) -> Figure:
    """Each run's loss and validation Dice, against the unit of the budget: steps or seconds."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    loss_axes, dice_axes = figure.subplots(1, 2, sharex=True)
    x_key, handles = "step" if by_steps else "seconds", {}
    for result in results:
        style = _get_style(networks.index(result.network))
        if steps := [(point[x_key], point["loss"]) for point in result.history["steps"]]:
            loss_axes.plot(*average_in_bins(steps, _LOSS_BIN_COUNT).T, markevery=0.2, **style)
        curve = ([point[key] for point in result.history["validation"]] for key in (x_key, "dice"))
        [handles[result.network]] = dice_axes.plot(*curve, **style)
    for axes, title in ((loss_axes, "Training loss"), (dice_axes, "Validation Dice")):
        axes.set(title=title, xlabel="Steps" if by_steps else "Seconds", xlim=(0, None))
        axes.grid(alpha=0.3)
    dice_axes.set_ylim(0, 1)
    figure.legend(handles.values(), handles.keys(), loc="outside right center", frameon=False)
    return figure


def plot_accuracy_against_speed(rows: Sequence[Row]) -> Figure:
    """Each network's Dice with its interval, against its inference time and against its FLOP count."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    titles = {"inference_seconds": "Inference, seconds per case", "gflop": "GFLOP"}
    for axes, (cost, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for index, row in enumerate(rows):
            errors = [[row["dice"] - row["dice_low"]], [row["dice_high"] - row["dice"]]]
            axes.errorbar(row[cost], row["dice"], errors, label=row["network"], ls="", capsize=3, **_get_style(index))
        axes.set(xlabel=title, xlim=(0, 1.1 * max(row[cost] for row in rows)))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Dice, with its 95% interval")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _get_style(index: int) -> dict:
    """Markers differ as well as colours, for print and for colour-blind readers."""
    return {"color": f"C{index % 10}", "marker": _MARKERS[index % len(_MARKERS)], "linewidth": 1.2}
