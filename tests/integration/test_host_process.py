"""What dualclaw does to the process that imports it, and to the console that runs it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

# Dependencies change these settings on import. The first pass imports them, and only the second is checked.
HOST_SCRIPT = """
import gc, importlib, pkgutil, sys, warnings

PACKAGES = ("data_prep", "networks", "pipeline")

def import_and_build():
    for package in PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    sys.modules["pipeline"].Segmenter(sys.argv[1])

def get_settings():
    return list(warnings.filters), gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.excepthook

import_and_build()
for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
    del sys.modules[name]
warnings.resetwarnings()
gc.enable()
gc.unfreeze()
gc.set_threshold(12345)
sys.excepthook = sys.__excepthook__
expected = get_settings()
import_and_build()
assert get_settings() == expected, (get_settings(), expected)
"""


@pytest.mark.slow
def test_importing_and_building_a_segmenter_changes_no_global_setting(reference_model):
    subprocess.run([sys.executable, "-c", HOST_SCRIPT, reference_model], check=True, timeout=600)


@pytest.mark.skipif(sys.platform == "win32", reason="file names cannot contain control characters")
@pytest.mark.parametrize(
    ("name", "encoding", "expected"),
    [("red\x1b[31m", "utf-8", r"red\x1b[31m"), ("é眼", "cp1252", r"é\u773c")],
    ids=["terminal_escape", "cp1252"],
)
def test_a_file_name_is_escaped_on_stdout_and_stderr(name, encoding, expected, tmp_path):
    def run_measure(masks):
        command = [sys.executable, "-m", "pipeline.cli", "measure", masks, "--out", f"{name}.out"]
        environment = os.environ | {"PYTHONIOENCODING": encoding}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding=encoding)

    mask = np.zeros((32, 32), np.uint8)
    mask[14:18, 4:28] = 255
    Image.fromarray(mask).save(tmp_path / f"{name}.png")
    succeeded, failed = run_measure(f"{name}.png"), run_measure(f"{name}.missing")
    assert succeeded.returncode == 0 and expected in succeeded.stdout, succeeded.stderr
    assert failed.returncode == 1 and expected in failed.stderr and "Traceback" not in failed.stderr
    assert "\x1b[31m" not in succeeded.stdout + succeeded.stderr + failed.stdout + failed.stderr
