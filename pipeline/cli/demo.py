"""Convert, train, segment and score the built-in samples."""

import argparse
import logging
from pathlib import Path
from typing import Literal

from pipeline.cli.options import add_options, get_settings

logger = logging.getLogger(__name__)

SAMPLES: tuple[Literal["ct", "vessels"], ...] = ("ct", "vessels")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("dualclaw-demo"), help="default: dualclaw-demo")
    add_options(parser, "max_minutes")
    parser.set_defaults(max_minutes=3.0)


def run(args: argparse.Namespace) -> int:
    from data_prep.convert import convert
    from data_prep.samples import write_sample
    from pipeline import workflows

    for kind in SAMPLES:
        directory = args.out / kind
        logger.info(f"\nThe {kind} sample, in {directory}")
        convert(write_sample(kind, directory / "raw"), directory / "dataset")
        workflows.train(directory / "dataset", directory / "model", **get_settings(args))
        workflows.evaluate(directory / "dataset", directory / "model", directory / "results")
    logger.info(
        "\nThe reports:" + "".join(f"\n  {(args.out / kind / 'results/report.html').resolve()}" for kind in SAMPLES)
    )
    return 0
