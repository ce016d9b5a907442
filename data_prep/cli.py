"""Prepare scans and their labels for training."""

import argparse
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_prep.discovery.archives import clean_up_extractions
from data_prep.errors import InputError
from data_prep.options import CONVERT_OPTIONS, Options
from data_prep.utils.console import log_to_console
from data_prep.utils.filenames import format_count

logger = logging.getLogger(__name__)

_SOURCE_HELP = "a directory tree, a zip, a cases.csv or one file"


def add_convert_options(parser: argparse.ArgumentParser, names: Iterable[str] = CONVERT_OPTIONS) -> None:
    """Add these fields of ``Options``, by default all."""
    group = parser.add_argument_group("finding and converting cases")
    for name in names:
        option = CONVERT_OPTIONS[name]
        if name == "structures":
            option.add_argument(group, "structure", action="append", dest=name, default=[], metavar="NAME[=ALIAS,...]")
        else:
            details = {"action": "store_true"} if option.type is bool else {"default": getattr(Options, name)}
            option.add_argument(group, name, **details)


def parse_convert_options(args: argparse.Namespace) -> Options:
    values = {name: getattr(args, name) for name in CONVERT_OPTIONS if name in args}
    values["png"] = bool(values.get("png") or values.get("window"))
    return Options(**values)


def _run_inspect(args: argparse.Namespace) -> int:
    from data_prep.dataset.pseudonyms import Pseudonyms, redact_errors
    from data_prep.discovery.overview import format_overview
    from data_prep.discovery.sources import find_cases

    options = parse_convert_options(args)
    pseudonyms = Pseudonyms(args.source) if args.pseudonymise else None  # Never saved.
    if pseudonyms:
        pseudonyms.add_source(args.source)
    with redact_errors(pseudonyms):
        discovery = find_cases(args.source, options, labelled=True, headers_only=True)
    logger.info(format_overview(discovery, options.test_share, pseudonyms))
    return 1 if discovery.refused or discovery.errors else 0


def _run_convert(args: argparse.Namespace) -> int:
    from data_prep.convert import convert
    from data_prep.dataset import load_dataset
    from data_prep.dataset.check import check_dataset

    summary = convert(args.source, args.out, parse_convert_options(args))
    logger.info(summary)
    logger.info(_describe_dataset(args.out))
    # Converting scans that have no labels at all is a job of its own, not a mistake.
    problems = check_dataset(args.out) if load_dataset(args.out).label_names else []
    for problem in problems:
        logger.info(f"Problem: {problem}")
    return 1 if summary.refused or summary.errors or problems else 0


def _run_check(args: argparse.Namespace) -> int:
    from data_prep.case import group_messages
    from data_prep.dataset import load_dataset
    from data_prep.dataset.check import check_dataset, describe_empty_masks

    problems = check_dataset(args.dataset, thorough=True)
    dataset = load_dataset(args.dataset)
    refused = group_messages(list(dataset.refused.items()))
    logger.info(_describe_dataset(args.dataset))
    for note in describe_empty_masks(dataset):
        logger.info(f"Note: {note}")
    for problem in (*problems, *(f"Refused by convert, so not in the data set: {line}" for line in refused)):
        logger.info(f"Problem: {problem}")
    if problems or refused:
        return 1
    logger.info("No problems found.")
    return 0


def _describe_dataset(directory: Path) -> str:
    from data_prep.dataset import load_dataset

    dataset = load_dataset(directory)
    splits = Counter(case.split for case in dataset.cases)
    patients = format_count(len({case.patient for case in dataset.cases}), "patient")
    labels = ", ".join(f"{value} = {name}" for value, name in dataset.label_names.items()) or "none"
    return (
        f"{directory} holds {format_count(len(dataset.cases), f'{dataset.modality} case')} of {patients}: "
        f"{splits['train']} train, {splits['val']} val, {splits['test']} test. Labels: {labels}."
    )


def _run_sample(args: argparse.Namespace) -> int:
    from data_prep.samples import write_sample

    table = write_sample(args.kind, args.out, cases=args.cases, seed=args.seed)
    logger.info(f"The synthetic {args.kind} sample is listed in {table}.")
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="data_prep", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        command_parser = commands.add_parser(name, help=summary, description=summary)
        command_parser.set_defaults(run=run)
        return command_parser

    inspect = add_command("inspect", _run_inspect, "Show what a source holds, and what convert would do with it.")
    inspect.add_argument("source", type=Path, metavar="SOURCE", help=_SOURCE_HELP)
    add_convert_options(inspect)
    convert = add_command(
        "convert", _run_convert, "Convert a source into a prepared data set, or bring one up to date."
    )
    convert.add_argument("source", type=Path, metavar="SOURCE", help=_SOURCE_HELP)
    convert.add_argument("--out", type=Path, required=True, metavar="DATASET", help="the data set's directory")
    add_convert_options(convert)
    check = add_command("check", _run_check, "Find missing or mismatched labels, duplicates, and leaks between splits.")
    check.add_argument("dataset", type=Path, metavar="DATASET", help="a directory that convert wrote")
    sample = add_command("sample", _run_sample, "Write a built-in synthetic sample, as raw DICOM or photos with masks.")
    sample.add_argument("kind", choices=("ct", "vessels"))
    sample.add_argument("--out", type=Path, required=True, metavar="DIRECTORY", help="a new or empty directory")
    sample.add_argument("--cases", type=int, metavar="N", help="how many patients")
    sample.add_argument("--seed", type=int, default=0, metavar="N", help="another seed gives other patients")
    return parser


@log_to_console()
def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    try:
        with clean_up_extractions():
            return args.run(args)
    except BrokenPipeError:
        return 1
    except (InputError, OSError) as error:
        logger.error(f"data_prep: {error}")
        return 1
    except KeyboardInterrupt:
        logger.error("data_prep: Interrupted. Run the same command again to resume.")
        return 130
