"""Write masks, measurements and a report for new scans or photos."""

import argparse
from pathlib import Path

from data_prep.cli import add_convert_options, parse_convert_options
from pipeline.cli.options import add_inference_arguments, add_options, get_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scans", type=Path, help="a file, a DICOM directory, a tree of patients, a zip or a cases.csv")
    add_inference_arguments(parser)
    add_options(parser, "modality")
    add_convert_options(parser, ["series", "pseudonymise"])


def run(args: argparse.Namespace) -> int:
    from pipeline import workflows

    workflows.segment(args.scans, args.model, args.out, options=parse_convert_options(args), **get_settings(args))
    return 0
