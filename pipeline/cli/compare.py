"""Train several networks on the same splits, seeds and budget, and test whether their scores differ.

After an interruption, the same command resumes. Networks and seeds can be added later.
"""

import argparse
from pathlib import Path

from data_prep.cli import add_convert_options, parse_convert_options
from data_prep.errors import InputError
from pipeline.cli.options import HARDWARE_OPTIONS, add_dataset_argument, add_options, get_settings
from pipeline.compare.presets import PRESETS, parse_architectures
from pipeline.runtime.options import PLAN_OPTIONS, parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_argument(parser)
    parser.add_argument(
        "--architectures",
        required=True,
        metavar="A,B,C",
        help=f"networks, or the papers' presets {', '.join(PRESETS)}; all are tested against the first",
    )
    parser.add_argument("--out", type=Path, required=True, help="a new directory, or that of an unfinished comparison")
    add_options(parser, "max_minutes", "max_epochs", *HARDWARE_OPTIONS, *PLAN_OPTIONS)
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds each network is trained with (default: 1)")
    parser.add_argument("--folds", type=int, help="cross-validate, and score out of fold instead of on the test cases")
    add_convert_options(parser)


def run(args: argparse.Namespace) -> int:
    from pipeline.compare.experiment import Experiment

    if args.max_minutes is not None and args.max_epochs is not None:
        raise InputError("Give --max-minutes for equal time or --max-epochs for equal steps, not both.")
    settings = get_settings(args)
    parse_overrides(settings)  # Fails before torch is imported.
    experiment = Experiment(
        out=args.out,
        networks=parse_architectures(args.architectures),
        seeds=args.seeds,
        folds=args.folds,
        settings=settings,
    )

    from pipeline.compare.workflow import compare_networks

    return 1 if compare_networks(args.dataset, experiment, parse_convert_options(args)) else 0
