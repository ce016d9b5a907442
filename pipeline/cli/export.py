"""Write a model as ONNX, as TorchScript, or as a MONAI bundle with literal settings."""

import argparse
import logging
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, required=True, help="a model directory, or a directory of folds")
    parser.add_argument("--to", required=True, choices=("bundle", "onnx", "torchscript"))
    parser.add_argument("--out", type=Path, required=True, help="the new file, or for a bundle the new directory")


def run(args: argparse.Namespace) -> int:
    from pipeline.workflows.export import export_model

    export_model(args.model, args.to, args.out)
    logging.getLogger(__name__).info(f"Wrote {args.out}")
    return 0
