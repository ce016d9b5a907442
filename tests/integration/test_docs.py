"""The ``python`` code blocks of the manual run. Those of one page share a namespace and a working directory."""

import re
import shutil
from pathlib import Path

import pydicom
import pytest

from data_prep.convert import convert
from pipeline import workflows

ROOT = Path(__file__).parents[2]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if b"```python" in page.read_bytes()]


@pytest.fixture(scope="session")
def example_files(scans, real_ct_model, photo_model, tmp_path_factory):
    """The files that the examples name."""
    directory, output_directory = tmp_path_factory.mktemp("examples"), tmp_path_factory.mktemp("segmented")
    series = scans.parent / "images/phantom_005"
    shutil.copytree(real_ct_model, directory / "model")
    description = shutil.copytree(photo_model, directory / "vessel-model") / "model.json"
    description.write_text(description.read_text().replace('"samples_only": true', '"samples_only": false'))
    shutil.copytree(series, directory / "patient/ct")
    convert(scans, directory / "dataset")

    workflows.segment(series, real_ct_model, output_directory, formats="rtstruct")
    structure_set = pydicom.dcmread(*output_directory.rglob("*.dcm"))
    structure_set.StructureSetROISequence[0].ROIName = "GTV"
    structure_set.StructureSetROISequence[0].ROIGenerationAlgorithm = "MANUAL"  # Conversion skips predictions.
    for name in ("export", "exports"):
        shutil.copytree(series, directory / name / "ct")
        structure_set.save_as(directory / name / "rtstruct.dcm")
    return directory


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_examples_run(page, example_files, tiny, tmp_path, monkeypatch):
    train = workflows.train

    def train_briefly(*arguments, **settings):
        return train(*arguments, **tiny | settings | {"max_minutes": 0.001})

    monkeypatch.setattr(workflows, "train", train_briefly)
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "examples"))
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in CODE_BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # A traceback then shows the page's own lines.
        exec(compile(padding + block[1], page, "exec"), namespace)
