import csv
from types import SimpleNamespace

import numpy as np
import pytest

from data_prep.scan import Scan


@pytest.fixture
def make_case():
    def create_case(name, fingerprint="first"):
        return SimpleNamespace(name=name, source=f"scans/{name}", fingerprint=fingerprint, series=None)

    return create_case


@pytest.fixture
def ct():
    """A scan in LPS order and its mask: a box of 100 HU at the patient's front right, and a smaller one behind."""
    mask = np.zeros((60, 50, 20), np.uint8, order="F")
    mask[5:25, 6:16, 4:10] = mask[40:45, 30:35, 14:16] = 1
    affine = np.diag([-1.0, -2.0, 3.0, 1.0])
    return Scan(array=mask * np.int16(200) - 100, affine=affine, modality="ct"), mask


@pytest.fixture
def photo():
    """A red image and its mask: one vessel, 6 pixels wide, from side to side."""
    mask = np.zeros((80, 120), np.uint8)
    mask[20:26] = 1
    return Scan(array=np.full((80, 120, 3), (200, 60, 40), np.uint8), affine=np.eye(4), modality="photo"), mask


@pytest.fixture
def read_table():
    def read_rows(path):
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return read_rows
