"""Measure the tumours or vessels in any masks.

The measurements and the report are those that segment gives, so a mask can be corrected by hand and measured again.
"""

import argparse
from pathlib import Path

from data_prep.cli import add_convert_options
from pipeline.cli.options import MEASUREMENT_OPTIONS, add_options, get_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("masks", type=Path, metavar="MASKS", help="a mask, a directory of masks, or a prepared data set")
    add("--out", type=Path, required=True, help="a new directory, or that of an earlier run")
    add("--scans", type=Path, help="the masks' scans or photos, for HU statistics and figures")
    add("--modality", choices=("ct", "mr"), help="what the scans are, where their files do not say")
    add_options(parser, *MEASUREMENT_OPTIONS)
    add_convert_options(parser, ["series", "structures", "pseudonymise"])


def run(args: argparse.Namespace) -> int:
    from pipeline.workflows.measure import measure_masks

    directory = measure_masks(
        args.masks,
        args.out,
        scans=args.scans,
        modality=args.modality,
        series=args.series,
        structures=tuple(args.structures),
        pseudonymise=args.pseudonymise,
        **get_settings(args),
    )
    directory.log_summary("measured")
    return 0
