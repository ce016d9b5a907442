"""The comparison's result tables, and their Markdown and LaTeX formats."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.compare.analysis import FLOP_SIDE
from pipeline.metrics.case import Row
from pipeline.reports.pages import format_heading, format_value

Columns = dict[str, Callable[[Row], str]]
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\N{EN DASH}": "--"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\N{NARROW NO-BREAK SPACE}": r"\,"}
)


@dataclass(frozen=True)
class Table:
    """Plain text, which each format escapes. The first line of ``cells`` holds the headings."""

    title: str
    caption: str
    cells: list[list[str]]


def build_tables(rows: Sequence[Row]) -> list[Table]:
    """Accuracy, the paired tests, cost, and pooled and per-slice metrics, from the rows of ``analyze_results``."""
    baseline = rows[0]

    def select_columns(*names: str) -> Columns:
        return {format_heading(name): _make_decimal_formatter(name) for name in names if baseline.get(name) is not None}

    accuracy: Columns = {"Dice (95% interval)": _make_interval_formatter("dice", ".3f")}
    accuracy |= select_columns(*(name for name in baseline if name.startswith("dice:")))
    if baseline["dice_sd_between_seeds"] is not None:
        accuracy["SD between seeds"] = _make_decimal_formatter("dice_sd_between_seeds")
    accuracy |= select_columns("precision", "recall", "iou", "cl_dice")
    if "hausdorff95" in baseline:
        accuracy[f"HD95 ({baseline['distance_unit']})"] = lambda row: format_value(row["hausdorff95"])
    if "false_lesions_per_scan" in baseline:
        accuracy["False lesions"] = lambda row: f"{row['false_lesions_per_scan']:.2f}"
    tests: Columns = {
        "Difference (95% interval)": _make_interval_formatter("difference", "+.3f"),
        "p": lambda row: f"{row['p']:.4f}",
        "Corrected p": lambda row: f"{row['p_holm']:.4f}",
        "Verdict": lambda row: row["verdict"] + ("" if row["seeds_agree"] else " (seeds disagree)"),
    }
    cost: Columns = {
        "Width": lambda row: str(row["width"]),
        "Parameters (M)": lambda row: format_value(row["parameters"] / 1e6),
        "GFLOP": lambda row: format_value(row["gflop"]),
        "Steps": lambda row: str(row["steps"]),
        "Training (s)": lambda row: format_value(row["training_seconds"]),
        "Inference (s)": lambda row: format_value(row["inference_seconds"]),
    }
    cost_caption = f"GFLOP for {FLOP_SIDE}x{FLOP_SIDE} pixels. Training per run; inference for the median case."
    names = ("dice", "precision", "recall", "f1", "iou")
    pooled, by_slice = (select_columns(*(f"{kind}_{name}" for name in names)) for kind in ("pooled", "slice"))
    definitions = [
        ("Accuracy", "Means per case. Intervals resample patients.", rows, accuracy),
        (
            f"Difference in Dice from {baseline['network']}",
            "A permutation test by patient, with Holm's correction over this table; the intervals are not corrected. "
            "Undecided does not mean equal.",
            rows[1:],
            tests,
        ),
        ("Cost", cost_caption, rows, cost),
        ("Pooled", "Over the pixels of all cases together.", rows, pooled),
        ("By slice", "Means over the slices that contain a label, as in the CT paper.", rows, by_slice),
    ]
    return [
        Table(title, caption, [["Network", *columns], *(_format_row(row, columns) for row in table_rows)])
        for title, caption, table_rows, columns in definitions
        if table_rows and columns
    ]


def format_markdown(notes: Sequence[str], tables: Sequence[Table]) -> str:
    def escape_text(text: str) -> str:
        # An underscore within a word is not emphasis, so network names need no escapes.
        return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

    blocks = [escape_text(note) for note in notes]
    for table in tables:
        header, *body = (f"| {' | '.join(map(escape_text, line))} |" for line in table.cells)
        rule = "|---|" + "--:|" * (len(table.cells[0]) - 1)
        blocks += [f"## {escape_text(table.title)}", "\n".join([header, rule, *body]), escape_text(table.caption)]
    return "\n\n".join(blocks) + "\n"


def format_latex(notes: Sequence[str], tables: Sequence[Table]) -> str:
    """Tables to ``\\input``. They need no package."""

    def escape_text(text: str) -> str:
        return " ".join(text.translate(_LATEX).split())

    lines = [f"% {escape_text(note)}" for note in notes]
    for table in tables:
        header, *body = (" & ".join(map(escape_text, line)) + r" \\" for line in table.cells)
        lines += [
            "",
            r"\begin{table*}\centering\footnotesize",
            rf"\caption{{{escape_text(table.title)}. {escape_text(table.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.cells[0]) - 1)}}}",
            *(r"\hline", header, r"\hline", *body, r"\hline"),
            r"\end{tabular}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _format_row(row: Row, columns: Columns) -> list[str]:
    return [row["network"], *(format_cell(row) for format_cell in columns.values())]


def _make_decimal_formatter(name: str) -> Callable[[Row], str]:
    return lambda row: f"{row[name]:.3f}"


def _make_interval_formatter(name: str, spec: str) -> Callable[[Row], str]:
    return lambda row: "{} ({} to {})".format(*(format(row[name + suffix], spec) for suffix in ("", "_low", "_high")))
