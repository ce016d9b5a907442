"""Whole-process time and peak memory, for every benchmark."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    seconds: float
    peak_mb: float


def time_command(
    command: Sequence[str | Path], *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Timing:
    """Time ``command``, including start-up. A non-zero exit status raises, with the tail of the output.

    The peak is that of the largest single process. Linux counts the parent's memory at the time of the fork
    towards it, so call this from a process with a small resident set.
    """
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=cwd, env={**os.environ, **(env or {})}, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{log.read().decode()[-2000:]}")
    return Timing(seconds, usage.ru_maxrss / 1024)
