"""Writing a comparison's tables, figures and page."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from data_prep.annotations.mask_files import get_suffix
from data_prep.masks import read_mask
from data_prep.utils.filenames import format_count
from data_prep.utils.redaction import Redactor
from data_prep.utils.storage import write_text
from pipeline.compare import charts, examples
from pipeline.compare.analysis import RunResult, analyze_results, collect_scores
from pipeline.compare.experiment import Run
from pipeline.compare.runs import ExperimentRunner
from pipeline.compare.statistics import compute_min_patient_count
from pipeline.compare.tables import build_tables, format_latex, format_markdown
from pipeline.metrics.case import Row
from pipeline.metrics.scoreboard import write_rows
from pipeline.reports.charts import render_data_uri
from pipeline.reports.pages import write_page

_CURVES_CAPTION = "One line per run. Validation intervals and cases depend on the budget, so compare by the tables."


def write_report(runner: ExperimentRunner, results: Sequence[RunResult], failures: Sequence[str]) -> str:
    """Write all outputs for the networks in ``results``, and return the main tables as Markdown."""
    output_directory, networks = runner.experiment.out, list(dict.fromkeys(result.network for result in results))
    case_rows = [row for network in networks for row in collect_scores(results, network)]
    network_rows = analyze_results(results, networks)
    write_rows(output_directory / "scores.csv", case_rows)
    write_rows(output_directory / "table.csv", network_rows)
    tables = build_tables(network_rows)
    design = _describe_design(runner, case_rows, {result.hardware for result in results})
    redactor = Redactor()
    for path in (runner.source, output_directory):
        redactor.add_path(path)
    notices = [*map(redactor.redact_text, failures), *_list_caveats(runner, case_rows, len(networks))]
    write_text(output_directory / "table.md", format_markdown([design, *notices], tables))
    write_text(output_directory / "table.tex", format_latex([design, *notices], tables))

    figures = []
    if selected := _build_examples(runner, [row for row in case_rows if row["seed"] == 0], networks):
        examples_uri = render_data_uri(examples.plot_examples(selected, networks), output_directory / "examples.png")
        figures.append(("Examples", examples.SELECTION_RULE, examples_uri))
    curves = charts.plot_learning_curves(results, networks, by_steps=runner.budget.seconds is None)
    figures.append(("Learning curves", _CURVES_CAPTION, render_data_uri(curves, output_directory / "curves.png")))
    speed_chart = charts.plot_accuracy_against_speed(network_rows)
    figures.append(("Accuracy against speed", "", render_data_uri(speed_chart, output_directory / "speed.png")))
    write_page(
        output_directory / "report.html",
        Path(__file__).with_name("compare.html"),
        title="Comparison of networks",
        design=design,
        notices=notices,
        tables=tables,
        figures=figures,
        shared=runner.shared_settings,
    )
    return format_markdown([design, *notices], tables[:3])


def _describe_design(runner: ExperimentRunner, rows: Sequence[Row], hardware: set[str]) -> str:
    experiment, budget = runner.experiment, runner.budget
    budget_text = f"{budget.steps} steps" if budget.seconds is None else f"{budget.seconds / 60:g} min"
    case_count, patient_count = (len({row[name] for row in rows}) for name in ("case", "patient"))
    folds = "" if experiment.folds is None else f" in each of {experiment.folds} folds"
    return (
        f"Each network was trained for {budget_text} on {' or '.join(sorted(hardware))}, "
        f"with {format_count(experiment.seeds, 'seed')}{folds}, "
        f"and scored on {format_count(case_count, 'out-of-fold case' if experiment.folds else 'test case')} "
        f"of {format_count(patient_count, 'patient')}."
    )


def _list_caveats(runner: ExperimentRunner, rows: Sequence[Row], network_count: int) -> list[str]:
    caveats = []
    if runner.dataset.synthetic:
        caveats.append("These are the built-in synthetic samples: the scores are no evidence about real images.")
    patient_count = len({row["patient"] for row in rows})
    if network_count > 1 and patient_count < (min_count := compute_min_patient_count(network_count - 1)):
        remedy = "" if runner.experiment.folds else " With --folds, all patients outside the test set are scored."
        caveats.append(f"Too few patients for any difference to be significant: that needs {min_count}.{remedy}")
    if runner.experiment.seeds == 1:
        caveats.append("With one seed, the tests ignore the variance between training runs. Add --seeds 3.")
    if missed_count := sum(row["status"] == "missed" for row in rows):
        caveats.append(f"{format_count(missed_count, 'row')} of scores.csv had no mask and got the worst score.")
    if excluded_count := len(runner.dataset.rejected_cases) - len(runner.get_missed_cases()):
        caveats.append(f"Not used in training or scoring: {format_count(excluded_count, 'rejected case')}.")
    return caveats


def _build_examples(runner: ExperimentRunner, rows: Sequence[Row], networks: Sequence[str]) -> list[examples.Example]:
    cases, selected = {case.name: case for case in runner.dataset.cases}, []
    for name, rank in examples.select_examples(rows).items():
        scan, reference = runner.read_case(cases[name])
        masks = [("", reference)]
        for network in networks:
            directory = runner.experiment.get_prediction_directory(Run(network, 0, None))
            mask_path = directory / (name + get_suffix(scan.modality))
            dice = fmean(row["dice"] for row in rows if (row["network"], row["case"]) == (network, name))
            prediction = read_mask(mask_path, scan) if mask_path.exists() else np.zeros_like(reference)
            masks.append((f"Dice {dice:.3f}" if mask_path.exists() else "No mask", prediction))
        selected.append(examples.build_example(f"{rank}\n{name[-26:]}", scan, runner.plan, masks))
    return selected
