"""Console output for the entry points. Everything else only logs."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_OWN_LOGGERS = ("data_prep", "pipeline")


def is_main_process() -> bool:
    """False in all but the first of the processes that ``torchrun`` starts."""
    return os.environ.get("RANK", "0") == "0"


class ConsoleHandler(logging.Handler):
    """Prints errors to stderr and the rest to stdout, above any progress bar.

    File names and headers may hold terminal control sequences, or characters that the console cannot encode. Both are
    escaped.
    """

    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.ERROR
        if not (is_error or is_main_process()):
            return
        stream = sys.stderr if is_error else sys.stdout
        text = "".join(
            char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in record.getMessage()
        )
        encoding = stream.encoding or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        if tqdm := sys.modules.get("tqdm"):
            tqdm.tqdm.write(text, stream)
        else:
            print(text, file=stream)
        stream.flush()


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print this project's log, unless the host has given its loggers a handler, and silence redundant libraries."""
    loggers = [logger for name in _OWN_LOGGERS if not (logger := logging.getLogger(name)).handlers]
    # pydicom quotes irregular values, which can be a name or a birth date. Ignite repeats every error.
    levels = dict.fromkeys(map(logging.getLogger, ("pydicom", "ignite")), logging.CRITICAL)
    levels |= dict.fromkeys(loggers, logging.INFO)
    previous_levels, handler = {logger: logger.level for logger in levels}, ConsoleHandler()
    for logger, level in levels.items():
        logger.setLevel(level)
    for logger in loggers:
        logger.addHandler(handler)
        logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"pydicom\.")
            warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # Our own limit rejects these.
            yield
    finally:
        for logger, level in previous_levels.items():
            logger.setLevel(level)
        for logger in loggers:
            logger.removeHandler(handler)
            logger.propagate = True
