"""A training run's directories, their lock, and its data."""

import hashlib
import shutil
from ast import literal_eval
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from filelock import FileLock

from data_prep.case import DiscoveryResult
from data_prep.dataset import PreparedCase
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.utils.console import is_main_process
from data_prep.utils.storage import OUTPUT_MARKER, lock_directory, read_json, write_json
from pipeline.model import Model
from pipeline.model.paths import (
    DESCRIPTION,
    WEIGHTS,
    find_run_directory,
    get_fold_directory,
    get_run_directory,
    is_trained,
    list_fold_directories,
    list_trained_folds,
)
from pipeline.runtime.devices import init_distributed, run_main_process_first
from pipeline.runtime.options import OPTIONS, parse_convert_options, parse_option
from pipeline.training import data
from pipeline.training.cache import compute_digest, prune_cache

FORMAT_VERSION = 1
_resources = ExitStack()


def release_run() -> None:
    """Release the run directory's lock, and the process group."""
    _resources.close()


class TrainingRun:
    """The directories and the data of one training. With ``fold``, the model goes to ``model_dir/fold_K``."""

    def __init__(self, model_dir: Path | str, fold: int | None, folds: int) -> None:
        self.fold = parse_option("fold", fold)
        self.folds = parse_option("folds", folds)
        self.root = Path(model_dir)
        self.model_directory = get_fold_directory(self.root, fold)
        self.directory = get_fold_directory(get_run_directory(self.root), fold)
        self.checkpoint = self.directory / "checkpoint.pt"

    @classmethod
    def start(
        cls,
        *,
        model_dir: Path | str,
        dataset_dir: Path | str | None,
        sample: str,
        device: torch.device | str,
        fold: int | None = None,
        folds: int = 5,
        cache_dir: Path | str | None = None,
        convert_options: Options | dict[str, Any] | None = None,
        discovery: DiscoveryResult | None = None,
        settings: dict[str, Any] | None = None,
    ) -> Self:
        """Lock the run directory, prepare the data and split it. ``release_run`` ends the run.

        Args:
            dataset_dir: A prepared data set, a raw directory or a ``cases.csv``. None is the built-in ``sample``.
            cache_dir: Where converted and preprocessed cases go, if not in the run directory.
            convert_options: Fields of ``data_prep.options.Options``.
            discovery: The cases of a raw ``dataset_dir``, if the caller has found them.
            settings: The options that must be repeated to resume the run.
        """
        run = cls(model_dir, fold, folds)
        source = None if dataset_dir is None else Path(dataset_dir)
        if source is not None and not source.exists():
            raise InputError(f"There is no {source}. Name a prepared data set, a directory of scans or a cases.csv.")
        run._reject_existing_models()
        init_distributed(device)
        if dist.is_initialized():
            _resources.callback(dist.destroy_process_group)
        with run_main_process_first():
            run._lock_directory()
            work_directory = Path(cache_dir) if cache_dir else get_run_directory(run.root)
            run._prepare_data(source, work_directory, sample, parse_convert_options(convert_options), discovery)
            run._write_record(settings or {})
            run._prune_cache(is_shared=bool(cache_dir))
        return run

    def _prepare_data(
        self,
        source: Path | None,
        work_directory: Path,
        sample: str,
        options: Options,
        discovery: DiscoveryResult | None,
    ) -> None:
        work_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(work_directory / "data.lock"):  # Folds may run concurrently.
            self.dataset = data.prepare_dataset(
                source, work_directory, sample=sample, options=options, discovery=discovery
            )
        self.training_cases, self.validation_cases = data.split_fold(self.dataset.cases, self.fold, self.folds)
        self.cases = [case for case in self.dataset.cases if case.split != "test"]
        self.cache = work_directory / "cache" / compute_digest(str(self.dataset.directory.resolve()))

    def get_datalist(self, split: str) -> list[dict[str, Any]]:
        """The ``train`` or ``val`` cases, as MONAI's data sets take them."""
        return [
            self.describe_case(case) for case in (self.training_cases if split == "train" else self.validation_cases)
        ]

    def describe_case(self, case: PreparedCase) -> dict[str, Any]:
        names = {"name": case.name, "patient": case.patient}
        return {"image": case.image, "label": case.label, "modality": self.dataset.modality, **names}

    def _prune_cache(self, *, is_shared: bool) -> None:
        """Keep only the current cases. A ``cache_dir`` that is shared also keeps those of other data sets."""
        if not is_main_process():
            return
        self.cache.mkdir(parents=True, exist_ok=True)
        prune_cache(self.cache, [self.describe_case(case) for case in self.cases])
        for path in () if is_shared else set(self.cache.parent.iterdir()) - {self.cache}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _reject_existing_models(self) -> None:
        if self.root.is_file():
            raise InputError(f"{self.root} is a file. Name a directory for the model.")
        # A single model and folds cannot share a directory, since one would hide the other.
        candidates = [self.root, *(list_fold_directories(self.root) if self.fold is None else [self.model_directory])]
        for directory in candidates:
            if is_trained(directory):
                is_occupied = directory != self.model_directory or not Model.load(directory).samples_only
            else:
                is_occupied = (
                    any((directory / name).exists() for name in (WEIGHTS, DESCRIPTION)) and not self.checkpoint.exists()
                )
            if is_occupied:
                raise InputError(
                    f"{directory} already holds a trained model. Name another model directory, or delete it."
                )

    def _lock_directory(self) -> None:
        if not is_main_process():
            return
        _resources.enter_context(lock_directory(self.directory, "run.lock"))
        (get_run_directory(self.root) / OUTPUT_MARKER).touch()

    def _write_record(self, settings: dict[str, Any]) -> None:
        """Store the splits and the options, unless they contradict an interrupted run."""
        if not is_main_process():
            return
        versions = [
            [(case.name, case.fingerprint) for case in cases] for cases in (self.training_cases, self.validation_cases)
        ]
        settings = {name: repr(value) for name, value in _parse_settings(settings).items()}
        settings["data"] = hashlib.sha256(repr(versions).encode()).hexdigest()
        record = self.directory / "run.json"
        for other in (find_run_directory(fold) / "run.json" for fold in list_trained_folds(self.root)):
            if other.exists() and (folds := read_json(other)["folds"]) != self.folds:
                raise InputError(f"The other folds in {self.root} were trained with --folds {folds}. Give the same.")
        if self.checkpoint.exists():
            previous = read_json(record)
            changed = [
                name for name, value in previous["settings"].items() if not _is_same_setting(name, value, settings)
            ]
            if changed and not previous["samples_only"]:
                differences = [f"--{name} was {previous['settings'][name]}" for name in changed if name != "data"]
                cause = ", ".join(differences) or "the data was different"
                raise InputError(
                    f"An unfinished run is in {self.directory}, in which {cause}. "
                    f"Repeat its command to finish it, name another model directory, or delete {self.checkpoint}."
                )
            if changed:
                self.checkpoint.unlink()
        splits = {"train": self.training_cases, "val": self.validation_cases}
        write_json(
            record,
            {
                "format_version": FORMAT_VERSION,
                "dataset": str(self.dataset.directory.resolve()),
                "samples_only": self.dataset.synthetic,
                "folds": self.folds,
                "settings": settings,
                "splits": {name: [case.name for case in cases] for name, cases in splits.items()},
            },
        )


def _is_same_setting(name: str, stored: str, settings: dict[str, str]) -> bool:
    """Compare the ``repr`` in ``run.json`` with the current one, as the option's type: ``'false'`` equals ``False``."""
    current = settings.get(name, stored)
    if current == stored or name not in OPTIONS:
        return current == stored
    return parse_option(name, literal_eval(stored)) == parse_option(name, literal_eval(current))


def _parse_settings(settings: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in settings.items() if name != "overrides"} | settings.get("overrides", {})
    return {name: parse_option(name, value) for name, value in values.items()}
