"""The definition of a comparison, and the layout of its output directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.dataset.pseudonyms import Pseudonyms, get_key_path
from data_prep.errors import InputError
from data_prep.utils.storage import OUTPUT_MARKER, read_json, write_json

FORMAT_VERSION = 1
# Settings that earlier releases did not have, with the values that describe how they trained.
_LEGACY_CONDITIONS = {"flatten_shading": False, "all_planes": False, "spatial_dims": 2, "cascade": False}


@dataclass(frozen=True)
class Run:
    """One training of one network. The field names are keys of the stored results."""

    network: str
    seed: int
    fold: int | None

    def __str__(self) -> str:
        return f"{self.network}, seed {self.seed}" + ("" if self.fold is None else f", fold {self.fold}")


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A comparison.

    Attributes:
        networks: The first is the baseline, against which all others are tested.
        seeds: Each network is trained with the seeds in ``range(seeds)``.
        folds: The fold count for cross-validation, which scores out of fold. If None, the test cases are scored.
        settings: Options of ``train.json`` for every run, such as ``max_minutes`` or ``max_epochs``.
    """

    out: Path
    networks: tuple[str, ...]
    seeds: int = 1
    folds: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.seeds < 1 or (self.folds is not None and self.folds < 2):
            raise InputError(f"Expected --seeds >= 1 and --folds >= 2, but got {self.seeds} and {self.folds}.")

    @property
    def runs(self) -> list[Run]:
        """The networks are interleaved, so that a slowdown of the machine affects all of them equally."""
        folds = [None] if self.folds is None else range(self.folds)
        return [Run(network, seed, fold) for seed in range(self.seeds) for fold in folds for network in self.networks]

    @property
    def work_directory(self) -> Path:
        return self.out / "work"

    @property
    def _record_path(self) -> Path:
        return self.out / "study.json"

    def get_model_directory(self, run: Run) -> Path:
        """The model directory of ``run``, which all folds of its network and seed share."""
        return self.out / "models" / run.network / f"seed_{run.seed}"

    def get_prediction_directory(self, run: Run) -> Path:
        return self.out / "predictions" / run.network / f"seed_{run.seed}"

    def get_result_path(self, run: Run) -> Path:
        return self.work_directory / "results" / f"{run.network}-{run.seed}-{run.fold}.json"

    @contextmanager
    def acquire_directory(self, pseudonyms: Pseudonyms | None) -> Iterator[None]:
        """Lock the output directory, which must be empty or contain a comparison."""
        from pipeline.outputs.records import acquire_output_directory

        if self._record_path.exists():
            if read_json(self._record_path).get("format_version") != FORMAT_VERSION:
                raise InputError(f"{self._record_path} has an unsupported format_version. Name another directory.")
            (self.out / OUTPUT_MARKER).touch()
        elif any(self.out.glob("[!.]*")):
            raise InputError(f"{self.out} already holds other data. Name a new or empty directory for the comparison.")
        with acquire_output_directory(self.out, pseudonyms):
            if not self._record_path.exists():
                write_json(self._record_path, {"format_version": FORMAT_VERSION})
            yield

    def migrate_key(self) -> None:
        """Move a pseudonym key out of the output directory, where older releases kept it."""
        if self._record_path.exists() and not get_key_path(self.out).exists():
            for path in sorted(self.work_directory.glob("data/*.key.json"))[:1]:
                write_json(self.out / OUTPUT_MARKER, {"pseudonymised": True})
                shutil.move(path, get_key_path(self.out))

    def read_conditions(self) -> dict[str, Any]:
        """The stored training conditions. Empty if no network has started training."""
        conditions = read_json(self._record_path).get("terms") if (self.out / "models").exists() else None
        return {} if conditions is None else _LEGACY_CONDITIONS | conditions

    def record_conditions(self, conditions: dict[str, Any]) -> None:
        """Store the training ``conditions``. Raises ``InputError`` if a network has started under different ones."""
        stored = self.read_conditions() or conditions
        differences = [
            "the data was different" if name == "data" else f"{name} was {stored.get(name)}"
            for name in stored | conditions
            if stored.get(name) != conditions.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.out} contains a comparison in which {', '.join(differences)}. "
                "Use the same data and options to resume it, or name another directory."
            )
        write_json(self._record_path, {"format_version": FORMAT_VERSION, "terms": conditions})
