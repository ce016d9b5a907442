"""Shared fixtures: small samples, and models with just enough training to segment them."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from data_prep.samples import write_sample

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Validation during training only feeds the curve, and takes longer than the steps of a small network.
NO_PERIODIC_VALIDATION = {"validate::dataloader::sampler": []}
TINY = {"architecture": "unet", "width": 4, "patch_size": 32, "batch_size": 2, **NO_PERIODIC_VALIDATION}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: trains a network or imports torch in a subprocess; scheduled first")


def pytest_collection_modifyitems(items):
    """An idle xdist worker steals from the end of another's queue, so the short tests belong there."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data sets."""
    directory = os.environ.get("DUALCLAW_TEST_DATA")
    if not directory:
        pytest.skip("DUALCLAW_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(params=["7e17092", "814bbe4"])
def release(request, tmp_path, monkeypatch):
    """A new copy of the files that a released commit wrote, as the working directory. See fixtures/generate.py."""
    with tarfile.open(Path(__file__).parent / f"fixtures/{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path / request.param, filter="data")
    monkeypatch.chdir(tmp_path / request.param)
    return tmp_path / request.param


@pytest.fixture(scope="session")
def tiny():
    """The training settings that cost least."""
    return TINY


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """One directory for all xdist workers, so that each model is trained once."""
    return tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent


def write_sample_once(kind, directory, shape):
    with FileLock(directory.with_suffix(".lock")):
        return write_sample(kind, directory / "raw", cases=10, shape=shape)


def train_once(table, name="model", **overrides):
    from pipeline import workflows

    model = table.parents[1] / name
    with FileLock(model.with_suffix(".lock")):
        return model if (model / "model.json").exists() else workflows.train(table, model, **TINY | overrides)


@pytest.fixture(scope="session")
def photos(shared_directory):
    return write_sample_once("vessels", shared_directory / "photos", (96, 128))


@pytest.fixture(scope="session")
def scans(shared_directory):
    return write_sample_once("ct", shared_directory / "scans", (96, 96, 10))


@pytest.fixture(scope="session")
def photo_model(photos):
    return train_once(photos, architecture="claw_unet", width=8, patch_size=64, batch_size=4, max_epochs=2)


@pytest.fixture(scope="session")
def ct_model(scans):
    return train_once(scans, architecture="csa_dpunet", batch_size=4, max_epochs=3)


@pytest.fixture(scope="session")
def reference_model(scans):
    """One uninterrupted epoch with the ``tiny`` settings, for tests that compare weights."""
    return train_once(scans, "reference", max_epochs=1)


@pytest.fixture(scope="session")
def real_ct_model(ct_model, tmp_path_factory):
    """``ct_model``, marked as trained on real data."""
    directory = shutil.copytree(ct_model, tmp_path_factory.mktemp("real") / "model")
    description = json.loads((directory / "model.json").read_text())
    description["trained_on"]["samples_only"] = False
    (directory / "model.json").write_text(json.dumps(description))
    return directory
