"""Score any tool's masks against reference masks.

Masks pair by name and are aligned through their geometry. A case without a usable mask counts as the worst.
"""

import argparse
import logging
from pathlib import Path

from data_prep.cli import add_convert_options
from data_prep.utils.options import Option
from pipeline.runtime.options import Positive

logger = logging.getLogger(__name__)

_TOLERANCE = Option(Positive, "the surface Dice's tolerance, in mm or else pixels (default: 2)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("predicted", type=Path, metavar="PREDICTED", help="a mask, SEG or RTSTRUCT, or a directory of them")
    add("true", type=Path, metavar="TRUE", help="the same, or a cases.csv, or a prepared data set")
    add("--out", type=Path, required=True, help="a directory for metrics.csv and summary.json")
    add("--split", choices=("test", "val", "train", "all"), help="default: test if TRUE marks test cases, else all")
    for side in ("predicted", "true"):
        add(f"--{side}-suffix", f"--{side}_suffix", metavar="TEXT", help=f"what ends the names of the {side} masks")
    _TOLERANCE.add_argument(parser, "tolerance")
    add_convert_options(parser, ["structures", "pseudonymise"])


def run(args: argparse.Namespace) -> int:
    from data_prep.case import group_messages
    from data_prep.errors import InputError
    from pipeline.metrics.surface import TOLERANCE
    from pipeline.workflows.score import score_masks

    summary = score_masks(
        args.predicted,
        args.true,
        args.out,
        split=args.split,
        predicted_suffix=args.predicted_suffix,
        true_suffix=args.true_suffix,
        tolerance=_TOLERANCE.convert("tolerance", args.tolerance) or TOLERANCE,
        structures=tuple(args.structures),
        pseudonymise=args.pseudonymise,
    )
    pooled = f"; pooled {summary['pooled']['dice']:.3f}" if summary["pooled"] else ""
    logger.info(f"Dice {summary['dice']:.3f} as the mean per case{pooled}.")
    if len(summary["labels"]) > 1:
        logger.info(
            "\n".join(f"  {name}: {scores['mean_per_case']['dice']:.3f}" for name, scores in summary["labels"].items())
        )
    logger.info(f"All scores: {args.out / 'metrics.csv'} and {args.out / 'summary.json'}")
    if missed := summary["missed"]:
        causes = "".join(f"\n  {line}" for line in group_messages(list(missed.items())))
        raise InputError(f"{len(missed)} of {summary['cases']} cases could not be scored, and count as 0:{causes}")
    return 0
