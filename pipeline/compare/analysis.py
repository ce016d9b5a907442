"""Aggregating the run results into one row of statistics for each network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Any

import numpy as np

from pipeline.compare.statistics import SIGNIFICANCE_LEVEL, adjust_holm, compute_paired_p, estimate_mean
from pipeline.metrics.case import Row
from pipeline.metrics.summary import AGREEMENTS, summarise_scores

FLOP_SIDE = 256
_VOLUME_METRICS = ("false_lesions_per_scan", "slice_dice", "slice_precision", "slice_recall", "slice_f1")


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The result of one run. The field names are the keys of ``work/results/*.json``.

    Attributes:
        rows: The scores of each case and label.
        gflop: For a square of ``FLOP_SIDE`` pixels.
        inference_seconds: For each case, from the scan in memory to its mask.
        fold_threshold: The probability threshold at which a fold was scored.
    """

    network: str
    seed: int
    fold: int | None
    rows: list[Row]
    hardware: str
    width: int
    parameters: int
    gflop: float
    steps: int
    training_seconds: float
    inference_seconds: list[float]
    history: dict[str, list[dict[str, float]]]
    fold_threshold: float | None = None


def collect_scores(results: Sequence[RunResult], network: str) -> list[Row]:
    """A network's rows from all its runs, in an order that is the same for every network."""
    rows = [
        {"network": network, "seed": result.seed, "fold": result.fold, **row}
        for result in results
        if result.network == network
        for row in result.rows
    ]
    return sorted(rows, key=lambda row: (row["seed"], row["case"], row["label"]))


def analyze_results(results: Sequence[RunResult], networks: Sequence[str]) -> list[Row]:
    """A row for each network. All but the first also contain their Dice difference from the first, and its test."""
    scores = [collect_scores(results, network) for network in networks]
    tests = [_compare_with_baseline(rows, scores[0]) for rows in scores[1:]]
    for test, p_holm in zip(tests, adjust_holm([test["p"] for test in tests]), strict=True):
        direction = "better" if test["difference"] > 0 else "worse"
        is_significant = p_holm <= SIGNIFICANCE_LEVEL and test["seeds_agree"]
        test |= {"p_holm": p_holm, "verdict": direction if is_significant else "undecided"}
    return [
        {"network": network, **_summarise_accuracy(rows), **test, **_summarise_cost(results, network)}
        for network, rows, test in zip(networks, scores, [{}, *tests], strict=True)
    ]


def _summarise_accuracy(rows: list[Row]) -> Row:
    summary = summarise_scores([row | {"case": (row["seed"], row["case"])} for row in rows])
    metrics: Row = {}
    for name in summary["mean_per_case"]:
        bounds = 0, 1 if name in AGREEMENTS else math.inf
        metrics |= _estimate_interval(name, [row[name] for row in rows], rows, bounds)
    dice_values = [row["dice"] for row in rows]
    by_seed = _average_by("seed", dice_values, rows)
    metrics["dice_sd_between_seeds"] = stdev(by_seed.values()) if len(by_seed) > 1 else None
    if len(by_label := _average_by("label", dice_values, rows)) > 1:
        metrics |= {f"dice:{label}": dice for label, dice in by_label.items()}
    metrics |= {f"pooled_{name}": value for name, value in (summary["pooled"] or {}).items()}
    return metrics | {name: summary[name] for name in (*_VOLUME_METRICS, "distance_unit") if name in summary}


def _compare_with_baseline(rows: list[Row], baseline: list[Row]) -> Row:
    differences = [row["dice"] - baseline_row["dice"] for row, baseline_row in zip(rows, baseline, strict=True)]
    return {
        **_estimate_interval("difference", differences, rows, (-1, 1)),
        "p": compute_paired_p(differences, [row["patient"] for row in rows]),
        "seeds_agree": len({np.sign(mean) for mean in _average_by("seed", differences, rows).values()}) == 1,
    }


def _summarise_cost(results: Sequence[RunResult], network: str) -> Row:
    runs = [result for result in results if result.network == network]
    return {
        "width": runs[0].width,
        "parameters": runs[0].parameters,
        "gflop": runs[0].gflop,
        "steps": round(fmean(run.steps for run in runs)),
        "training_seconds": fmean(run.training_seconds for run in runs),
        # The median, since the first case includes the kernels' warm-up.
        "inference_seconds": median(seconds for run in runs for seconds in run.inference_seconds),
    }


def _estimate_interval(name: str, values: list[float], rows: list[Row], bounds: tuple[float, float]) -> Row:
    estimate = estimate_mean(values, [row["patient"] for row in rows], bounds)
    return dict(zip((name, f"{name}_low", f"{name}_high"), map(float, estimate), strict=True))


def _average_by(column: str, values: list[float], rows: list[Row]) -> dict[Any, float]:
    groups: dict[Any, list[float]] = {}
    for value, row in zip(values, rows, strict=True):
        groups.setdefault(row[column], []).append(value)
    return {key: fmean(group) for key, group in groups.items()}
