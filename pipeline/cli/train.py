"""Train a model on annotated scans or photos.

The data determines the bundle and every setting. After an interruption, the same command resumes the run.
"""

import argparse
import time
from pathlib import Path

from data_prep.cli import add_convert_options, parse_convert_options
from pipeline.cli.options import HARDWARE_OPTIONS, add_dataset_argument, add_options, get_settings
from pipeline.runtime.options import PLAN_OPTIONS, parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_argument(parser)
    parser.add_argument("--model", type=Path, required=True, help="the model's directory; MODEL.run is made beside it")
    parser.add_argument("--protocol", choices=["paper"], help="train as the network's paper does")
    add_options(parser, "max_minutes", "max_epochs", "architecture", "fold", "folds", "seed", "pretrained", "init_from")
    add_options(parser, *HARDWARE_OPTIONS, *PLAN_OPTIONS)
    add_convert_options(parser)


def run(args: argparse.Namespace) -> int:
    from pipeline import workflows

    settings = get_settings(args) | {"started": time.monotonic() - time.process_time()}
    parse_overrides(settings)  # Fails before torch is imported.
    workflows.train(args.dataset, args.model, options=parse_convert_options(args), protocol=args.protocol, **settings)
    return 0
