"""The part of each image that is measured, such as the surgical site."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.dataset.pseudonyms import Pseudonyms, redact_errors
from data_prep.errors import InputError
from data_prep.scan import Scan
from pipeline.measure.outlines import fill_outlines


@dataclass(frozen=True)
class Regions:
    """One mask for all cases, or a directory of masks named after the cases (real names, with ``pseudonyms``)."""

    path: Path
    files: dict[str, Path]
    pseudonyms: Pseudonyms | None

    @classmethod
    def from_path(cls, path: Path, pseudonyms: Pseudonyms | None = None) -> Regions:
        from data_prep.masks import find_masks

        with redact_errors(pseudonyms):
            if not path.exists():
                raise InputError(f"The region {path} does not exist. Name a mask, or a directory with one per case.")
            return cls(path, find_masks(path), pseudonyms)

    def find_file(self, name: str) -> Path | None:
        if self.path.is_file():
            return self.path
        name = self.pseudonyms.get_real_name(name) if self.pseudonyms else name
        if name in self.files:
            return self.files[name]
        matches = [file for mask_name, file in self.files.items() if has_name_suffix(mask_name, name)]
        return matches[0] if len(matches) == 1 else None

    def read(self, name: str, scan: Scan) -> np.ndarray:
        from data_prep.masks import read_mask

        file = self.find_file(name)
        if file is None:
            raise InputError(f"{self.path} holds no single region for {name}. Add one mask with that name.")
        region = read_mask(file, scan)
        if not region.any():
            raise InputError(f"The region {file} is empty. Mark the area to measure in white on black.")
        return fill_outlines(region, scan, file)


def has_name_suffix(name: str, case: str) -> bool:
    """Whether ``name`` is ``case`` plus one word, as in ``01_h_mask``. A numeric suffix denotes another case."""
    separator, word = name[len(case) : len(case) + 1], name[len(case) + 1 :]
    return name.startswith(case) and separator in ("_", "-", ".") and word.isalnum() and not word.isdigit()
