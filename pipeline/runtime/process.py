"""Process-wide settings and error reporting for the entry points."""

import atexit
import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

from data_prep.errors import InputError

logger = logging.getLogger(__name__)


def freeze_gc() -> None:
    """Exempt all current objects from garbage collection. Without a final collection, Triton prints leak reports."""
    gc.freeze()
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else None)


def find_user_error(error: BaseException | None) -> BaseException | None:
    """The cause that a user can act on, from under the ``RuntimeError``s that MONAI wraps around it."""
    while error is not None and not isinstance(error, InputError | OSError):
        error = error.__cause__
    return error


@contextmanager
def unwrap_user_errors() -> Iterator[None]:
    """Raise such a cause itself, so that callers can catch it."""
    try:
        yield
    except RuntimeError as error:
        if user_error := find_user_error(error):
            raise user_error from user_error.__cause__
        raise


def print_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """A ``sys.excepthook``: one line for an error that the user can fix, and a traceback for any other."""
    if isinstance(error, KeyboardInterrupt):
        logger.error("\nInterrupted. Run the same command to resume.")
    elif user_error := find_user_error(error):
        logger.error(f"error: {user_error}")
    else:
        sys.__excepthook__(error_type, error, traceback)
