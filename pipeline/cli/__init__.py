"""Train a model on annotated scans or photos, and turn new ones into masks, measurements and a report.

Research software, not a medical device.
"""

import argparse
import difflib
import gc
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata

from data_prep.discovery.archives import clean_up_extractions
from data_prep.utils.console import log_to_console
from pipeline.runtime.process import find_user_error, freeze_gc, print_error

COMMANDS = ("train", "segment", "evaluate", "score", "measure", "compare", "export", "demo")


@log_to_console()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dualclaw", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=metadata.version("dualclaw"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name, help=description.splitlines()[0], description=description, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        known_options = [option for option in args.parser._option_string_actions if "_" not in option]
        nearest = difflib.get_close_matches(unknown[0].split("=")[0], known_options, 1)
        hint = "".join(f" Did you mean {option}?" for option in nearest)
        args.parser.exit(2, f"error: dualclaw {args.command} does not take {unknown[0]}.{hint}\n")
    try:
        with clean_up_extractions():
            return args.run(args)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, Exception) and not find_user_error(error):
            raise
        print_error(type(error), error, None)
        return 1 if isinstance(error, Exception) else 130


def program() -> None:
    """The console script."""
    # With the default threshold, collecting torch's and MONAI's objects takes over a second.
    gc.set_threshold(200_000)
    status = main()
    freeze_gc()
    sys.exit(status)
