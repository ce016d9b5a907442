"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from pipeline.runtime.options import OPTIONS, parse_option

HARDWARE_OPTIONS = ("device", "precision")
MEASUREMENT_OPTIONS = ("region", "pixel_size", "wide")


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """Add these options of the bundle configs. ``get_settings`` returns their values."""
    for name in names:
        OPTIONS[name].add_argument(parser, name)
    parser.set_defaults(setting_names=[*(parser.get_default("setting_names") or ()), *names])


def get_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The options from ``add_options`` that are set."""
    return {
        name: parse_option(name, value) for name in args.setting_names if (value := getattr(args, name)) is not None
    }


def add_dataset_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a prepared data set, a directory or zip of scans, or a cases.csv")


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, required=True, help="a model directory, or a directory of folds")
    parser.add_argument("--out", type=Path, required=True, help="a new directory, or that of an earlier run")
    add_options(parser, "formats", *MEASUREMENT_OPTIONS, "scale", "trial", *HARDWARE_OPTIONS)
