"""Training and scoring each network through the bundles, under the same conditions."""

import hashlib
import time
from ast import literal_eval
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

import networks
from data_prep.annotations.mask_files import write_mask
from data_prep.case import RejectedCase
from data_prep.dataset import PreparedCase, PreparedDataset
from data_prep.dataset.pseudonyms import get_key_path
from data_prep.errors import InputError
from data_prep.masks import read_mask
from data_prep.options import Options
from data_prep.scan import Scan
from data_prep.utils.filenames import format_count
from data_prep.utils.storage import read_json, write_json
from networks.cost import flops_per_pixel
from networks.registry import get_network_class
from pipeline import bundle, workflows
from pipeline.compare.analysis import FLOP_SIDE, RunResult
from pipeline.compare.experiment import Experiment, Run
from pipeline.metrics import Scoreboard
from pipeline.model import Model
from pipeline.model.paths import get_fold_directory, get_run_directory, is_trained
from pipeline.model.plan import Plan, get_task
from pipeline.runtime.options import PLAN_OPTIONS
from pipeline.runtime.process import unwrap_user_errors
from pipeline.training import data
from pipeline.training.handlers.learning_rate import Budget
from pipeline.workflows.segmenter import Segmenter

type Settings = dict[str, Any]

# The width is planned per network, since the same channel count costs many times more in some than in others.
_SHARED_SETTINGS = [name for name in PLAN_OPTIONS if name != "width"]
_HARDWARE_SETTINGS = ("device", "precision")


def load_with_default_postprocessing(directory: Path) -> Model:
    """The model with its plan's default threshold and no size filter, as ``train --fold`` scores it."""
    model = Model.load(directory)
    return replace(model, threshold=model.plan.stage.default_threshold, min_size=0)


def _read_width(model_directory: Path, run_directory: Path) -> int | None:
    """The ``--width`` of an interrupted run, else the width of the network's other runs, if any."""
    if (run_directory / "checkpoint.pt").exists():
        return literal_eval(read_json(run_directory / "run.json")["settings"]["width"])
    return next((read_json(path)["width"] for path in model_directory.parent.glob("*.run/**/plan.json")), None)


def _select_scored_cases(dataset: PreparedDataset, fold: int | None, fold_count: int | None) -> list[PreparedCase]:
    if fold_count is None:
        return [case for case in dataset.cases if case.split == "test"]
    return data.split_fold(dataset.cases, fold, fold_count)[1]


def _rank_restrictions(architecture: str) -> tuple[bool, bool, int]:
    network = get_network_class(architecture)
    return not network.supports_3d, not network.supports_planar_levels, network.size_multiple


def _plan_training(experiment: Experiment, dataset: PreparedDataset, settings: Settings) -> tuple[Plan, Budget, str]:
    """The plan, the budget and a description of the hardware.

    Builds a trainer without running it, so that the first network's budget excludes the cache and the imports.
    """
    with unwrap_user_errors():
        workflow = workflows.open_workflow(
            bundle.select_bundle(get_task(dataset.modality)),
            ["train.json"],
            dataset_dir=dataset.directory,
            model_dir=experiment.work_directory / "plan",
            architecture=max(experiment.networks, key=_rank_restrictions),  # Its plan is valid for all.
            fold=experiment.runs[0].fold,
            **settings,
        )
        try:
            get_item = workflow.parser.get_parsed_content
            get_item("train#trainer")
            device, dtype = torch.device(get_item("device")), str(get_item("dtype")).removeprefix("torch.")
            cpu_name = format_count(torch.get_num_threads(), "CPU thread")
            device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name
            return get_item("plan"), get_item("budget"), f"{device_name} in {dtype}"
        finally:
            workflow.finalize()


@dataclass(frozen=True)
class ExperimentRunner:
    """Trains and scores the runs of an experiment. Create it with ``from_source``."""

    experiment: Experiment
    source: Path
    dataset: PreparedDataset
    settings: Settings
    plan: Plan
    budget: Budget
    hardware: str

    @classmethod
    def from_source(cls, experiment: Experiment, source: Path, options: Options) -> Self:
        """Convert ``source``, plan, fill the cache and record the training conditions, once for all runs."""
        work_directory, key_path = experiment.work_directory, get_key_path(experiment.out)
        dataset = data.prepare_dataset(source, work_directory, sample="", options=options, key_path=key_path)
        if not _select_scored_cases(dataset, experiment.runs[0].fold, experiment.folds):
            raise InputError(f"{source} has no test cases to score. Mark some in cases.csv, or add --folds 5.")
        # The planner's rules change between releases, so a resumed comparison does not plan again.
        stored = {name: value for name, value in experiment.read_conditions().items() if name in _SHARED_SETTINGS}
        settings = {"cache_dir": work_directory, "folds": experiment.folds, **stored, **experiment.settings}
        # Only the papers' own networks support deep supervision, so enabling it by default would favour them.
        settings["deep_supervision"] = settings.get("deep_supervision") or False
        runner = cls(experiment, source, dataset, settings, *_plan_training(experiment, dataset, settings))
        versions = [(case.name, case.patient, case.split, case.fingerprint) for case in dataset.cases]
        conditions = {
            "data": hashlib.sha256(repr((versions, dataset.label_names)).encode()).hexdigest(),
            "hardware": runner.hardware if runner.budget.seconds else None,  # Equal time needs equal speed.
            "folds": experiment.folds,
            **{name: value for name, value in experiment.settings.items() if name not in _HARDWARE_SETTINGS},
        }
        experiment.record_conditions(conditions | runner.shared_settings)
        return runner

    @property
    def shared_settings(self) -> Settings:
        """The plan's settings, which every network gets."""
        settings = self.plan.to_settings()
        settings |= {"hu_range": settings["window"], "cascade": bool(settings["coarse_stage"])}
        return {name: settings[name] for name in _SHARED_SETTINGS}

    def execute_run(self, run: Run) -> RunResult:
        """Train and score ``run``, skipping the steps that are already complete."""
        result_path, root = self.experiment.get_result_path(run), self.experiment.get_model_directory(run)
        model_directory = get_fold_directory(root, run.fold)
        run_directory = get_fold_directory(get_run_directory(root), run.fold)
        if not result_path.exists() or self._is_outdated(RunResult(**read_json(result_path))):
            if not is_trained(model_directory):
                settings = self.settings | self.shared_settings
                settings |= {"architecture": run.network, "seed": run.seed, "fold": run.fold}
                settings["width"] = settings.get("width") or _read_width(root, run_directory)
                workflows.train(self.dataset.directory, root, **settings)
            write_json(result_path, asdict(self._score_run(run, model_directory, run_directory)))
        return RunResult(**read_json(result_path))

    def get_missed_cases(self) -> list[RejectedCase]:
        """The test cases that conversion rejected. Every network gets the worst score on them."""
        is_scored = self.experiment.folds is None
        return [entry for entry in self.dataset.rejected_cases if entry.split == "test" and is_scored]

    def read_case(self, case: PreparedCase) -> tuple[Scan, np.ndarray]:
        """The scan of ``case``, and its reference with the user's label values, as in the predictions."""
        scan = case.read_scan(self.dataset.modality)
        return scan, np.array([0, *self.plan.label_values], np.uint8)[read_mask(case.label, scan)]

    def _is_outdated(self, result: RunResult) -> bool:
        """Older releases scored every fold at 0.5, and did not count rejected test cases."""
        if result.fold is not None:
            return (result.fold_threshold or 0.5) != self.plan.stage.default_threshold
        missed_names = {row["case"] for row in result.rows} - {case.name for case in self.dataset.cases}
        return missed_names != {entry.name for entry in self.get_missed_cases()}

    def _score_run(self, run: Run, model_directory: Path, run_directory: Path) -> RunResult:
        settings: Settings = {name: self.experiment.settings.get(name) for name in _HARDWARE_SETTINGS}
        if run.fold is not None:  # A fold's post-processing was tuned on the cases that it is scored on.
            settings["model#_target_"] = f"{__name__}.load_with_default_postprocessing"
        model, segmenter, durations = Model.load(model_directory), Segmenter(model_directory, **settings), []
        scoreboard = Scoreboard(dict(zip(self.plan.label_values, self.plan.labels, strict=True)))
        for case in _select_scored_cases(self.dataset, run.fold, self.experiment.folds):
            scan, reference = self.read_case(case)
            start = time.perf_counter()
            try:
                prediction = segmenter(scan)
            except InputError as error:
                scoreboard.add_missed(case.name, case.patient, str(error), reference, scan)
                continue
            finally:
                durations.append(time.perf_counter() - start)
            scoreboard.add(case.name, case.patient, prediction, reference, scan)
            mask_path = self.experiment.get_prediction_directory(run) / case.name
            write_mask(mask_path, prediction, scan, numbered=self.plan.label_values != [1])
        for entry in self.get_missed_cases():
            scoreboard.add_missed(entry.name, entry.patient or entry.name, entry.reason)
        network = networks.get_network(**model.plan.network_arguments)
        return RunResult(
            **asdict(run),
            rows=scoreboard.rows(),
            hardware=self.hardware,
            width=model.plan.stage.width,
            parameters=sum(weights.numel() for weights in network.parameters()),
            gflop=flops_per_pixel(network, model.plan.in_channels, FLOP_SIDE) * FLOP_SIDE**2 / 1e9,
            steps=model.training["steps"],
            training_seconds=model.training["seconds"],
            inference_seconds=durations,
            history=read_json(run_directory / "history.json"),
            fold_threshold=None if run.fold is None else model.plan.stage.default_threshold,
        )
