"""Segment and score the annotated cases that a model has not seen."""

import argparse

from data_prep.cli import add_convert_options, parse_convert_options
from pipeline.cli.options import add_dataset_argument, add_inference_arguments, add_options, get_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_argument(parser)
    add_inference_arguments(parser)
    add_options(parser, "split")
    add_convert_options(parser)


def run(args: argparse.Namespace) -> int:
    from pipeline import workflows

    workflows.evaluate(args.dataset, args.model, args.out, options=parse_convert_options(args), **get_settings(args))
    return 0
