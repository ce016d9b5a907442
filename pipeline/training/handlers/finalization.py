"""What follows the last step: the final validation, the model directory and the training report."""

import copy
import logging
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import ConcatDataset
from tqdm import tqdm

from data_prep.utils.console import is_main_process
from data_prep.utils.storage import read_json, write_csv, write_json
from networks.fusion import for_inference
from pipeline.geometry.grid import Grid
from pipeline.inference.config_checks import validate_preprocessing
from pipeline.inference.features import FeatureExtractor, fit_feature_distribution
from pipeline.inference.predictor import Predictor
from pipeline.inference.quality_checks import compute_uncertain_fraction, get_validation_warnings
from pipeline.metrics.overlap import compute_mean_dice
from pipeline.metrics.training_record import load_training_record, write_training_record
from pipeline.model import Model
from pipeline.model.paths import find_run_directory, get_run_directory, list_trained_folds
from pipeline.model.plan import Plan
from pipeline.reports.training_report import write_training_report
from pipeline.training.cache import MappedDataset
from pipeline.training.fingerprint_cache import compute_fingerprints
from pipeline.training.handlers.progress import ProgressHandler
from pipeline.training.handlers.validation import select_cases_within_budget
from pipeline.training.postprocessing_search import PostprocessingSearch
from pipeline.training.run import TrainingRun
from pipeline.transforms.postprocessing import ToSourceGridd, to_mask
from pipeline.transforms.preprocessing import LoadScand

logger = logging.getLogger(__name__)

_EXAMPLE_COUNT = 4
_MAX_FEATURE_CASES = 64
# The time reserved for a case beside the network's, for its features, and for writing the files and exiting.
_SECONDS_PER_CASE, _SECONDS_TO_EXIT = 0.03, 3.0
_SECONDS_PER_FEATURE_CASE = {2: 0.06, 3: 0.2}
_SECONDS_PER_MEGAVOXEL = 0.3  # For the post-processing search, which in a cascade covers only small regions.
# The final validation covers this many cases even if it then overruns the budget by more than this factor.
_MIN_VALIDATION_CASES, _MAX_OVERRUN = 3, 1.02


class FinalizationHandler:
    """Validates the final weights, and writes the model and the training report.

    The model is the last state, not the best one on validation cases: once the learning rate has decayed to zero, the
    differences between a few validation scores are mostly noise.

    Args:
        case_costs: The fraction of the budget that each validation case takes.
        budget_fraction: The fraction that the final validation may use. A fold scores all its cases.
        curve_indices: The cases of the validation curve, to which its last point is limited too.
    """

    def __init__(
        self,
        run: TrainingRun,
        plan: Plan,
        *,
        predictor: Predictor,
        network: nn.Module,
        device: torch.device | str,
        dtype: torch.dtype,
        monitor: ProgressHandler,
        training_cases: MappedDataset,
        validation_cases: MappedDataset,
        case_costs: np.ndarray,
        budget_fraction: float,
        curve_indices: list[int],
        init_from: Path | str | None = None,
    ) -> None:
        self.run, self.plan, self.predictor, self.monitor = run, plan, predictor, monitor
        self.network, self.device, self.dtype, self.init_from = network, device, dtype, init_from
        self.training_cases, self.validation_cases, self.curve_indices = training_cases, validation_cases, curve_indices
        self.indices = select_cases_within_budget(case_costs, budget_fraction if run.fold is None else np.inf)
        self.cost = float(case_costs[self.indices].sum())

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._prepare_finalization)
        if is_main_process():
            engine.add_event_handler(Events.COMPLETED, self._finalize_run)

    def _prepare_finalization(self) -> None:
        """Load whatever could fail after the last step, and reserve the time that finalization takes."""
        validate_preprocessing(self.plan, self.training_cases.transform, self.predictor.inferer)
        self._fingerprints = compute_fingerprints(self.run, self.plan.stage.axes)
        self._parent_record = None if self.init_from is None else load_training_record(Model.load(self.init_from))
        voxel_count = sum(self.validation_cases.map_arrays(index)["label"].size for index in self.indices)
        self.monitor.schedule.reserved_seconds = (
            self.cost * (self.monitor.schedule.budget.seconds or 0)
            + _SECONDS_PER_CASE * len(self.indices)
            + (0 if self.plan.coarse_stage else _SECONDS_PER_MEGAVOXEL * voxel_count / 1e6)
            + self._get_closing_seconds()
        )

    def _get_closing_seconds(self) -> float:
        """The time for all that follows the validation."""
        case_count = min(len(self.run.cases), _MAX_FEATURE_CASES)
        return _SECONDS_PER_FEATURE_CASE[self.plan.stages[0].spatial_dims] * case_count + _SECONDS_TO_EXIT

    def _finalize_run(self) -> None:
        run, stage, schedule = self.run, self.plan.stage, self.monitor.schedule
        voxel_mm3 = float(np.prod(stage.spacing)) if any(case.has_spacing for case in self._fingerprints) else None
        search = PostprocessingSearch(self.training_cases.load_min_lesion_sizes(), voxel_mm3, stage.default_threshold)
        rows, examples, uncertain_fractions = self._validate_cases(search)
        scores = [row["dice"] for row in rows]
        if scores:
            self.monitor.record_dice(fmean(scores[: len(self.curve_indices)]))
        self.monitor.close()
        write_json(run.directory / "validation.json", rows)
        pairs = zip(run.cases, self._fingerprints, strict=True)
        cases = [(case.name, case.patient, fingerprint.image_hash) for case, fingerprint in pairs]
        write_training_record(run.directory, run.dataset.directory, cases, self._parent_record)

        threshold, min_size = search.select_best()
        label_dice = {self.plan.label_names[label]: dice for label, dice in search.get_label_dice(threshold).items()}
        model = Model(
            members=(run.model_directory,),
            plan=self.plan,
            threshold=threshold,
            min_size=min_size,
            trained_on=self._describe_data(uncertain_fractions),
            training={
                "steps": schedule.step,
                "seconds": round(schedule.seconds, 1),
                "validation_dice": fmean(scores) if scores else None,
                "label_dice": label_dice,
            },
        )
        model.save(self.network)
        run.checkpoint.unlink()
        self._report_results(model, examples, rows, search)
        if run.fold is not None:
            self._write_out_of_fold_scores()

    def _validate_cases(self, search: PostprocessingSearch) -> tuple[list[dict[str, Any]], list[Any], list[float]]:
        """Score on the sources' grids at the default threshold, since one chosen on these cases would be biased."""
        stage = self.plan.stage
        predictor = replace(
            self.predictor,
            network=for_inference(self.network, self.device, self.dtype),
            postprocessing=ToSourceGridd("pred", threshold=stage.default_threshold),
        )
        rows, examples, uncertain_fractions = list[dict[str, Any]](), list[Any](), []
        schedule = self.monitor.schedule
        has_deadline = schedule.budget.seconds and not schedule.budget.steps and self.run.fold is None
        deadline = (schedule.budget.seconds or 0) - self._get_closing_seconds() if has_deadline else np.inf
        for index in tqdm(self.indices, "Validating", unit="case", delay=2, leave=False):
            if len(rows) >= _MIN_VALIDATION_CASES and schedule.seconds > deadline * _MAX_OVERRUN:
                break
            cached = self.validation_cases[index]
            source = LoadScand("image", modality=self.plan.modality)(self.validation_cases.data[index])
            grid = Grid(source["scan"], stage.axes, stage.spacing)
            started = time.monotonic()
            result = predictor.predict_preprocessed({"image": cached["image"], "scan": source["scan"], "grid": grid})
            seconds = time.monotonic() - started
            probabilities, mask = result["pred_probabilities"], to_mask(result["pred"])
            search.add_case(probabilities, cached["label"][0].numpy())
            uncertain_fractions.append(compute_uncertain_fraction(probabilities))
            dice = compute_mean_dice(mask, source["label"], len(self.plan.labels))
            rows.append(
                {
                    "case": source["name"],
                    "patient": source["patient"],
                    "fold": self.run.fold,
                    "dice": dice,
                    "seconds": round(seconds, 2),
                }
            )
            if len(examples) < _EXAMPLE_COUNT:
                examples.append((source["name"], source["scan"], mask, source["label"]))
        return rows, examples, uncertain_fractions

    def _describe_data(self, uncertain_fractions: list[float]) -> dict[str, Any]:
        statistics = defaultdict(list)
        for case in self._fingerprints:
            for name, value in case.statistics.items():
                statistics[name].append(value)
        return {
            "samples_only": self.run.dataset.synthetic,
            "training_cases": len(self.training_cases),
            "validation_cases": len(self.validation_cases),
            "ranges": {name: [round(min(values), 3), round(max(values), 3)] for name, values in statistics.items()},
            "uncertain_share": round(median(uncertain_fractions), 3) if uncertain_fractions else None,
            "features": self._fit_features(),
        }

    def _fit_features(self) -> dict[str, Any] | None:
        extract_features = FeatureExtractor(copy.deepcopy(self.network).cpu().eval(), self.plan)
        cases = ConcatDataset[Any]([self.training_cases, self.validation_cases])
        indices = np.random.default_rng(0).permutation(len(cases))[:_MAX_FEATURE_CASES].tolist()
        return fit_feature_distribution([extract_features(cases[index]["image"]) for index in indices])

    def _report_results(
        self, model: Model, examples: list[Any], rows: list[dict[str, Any]], search: PostprocessingSearch
    ) -> None:
        notices, default_threshold = [], self.plan.stage.default_threshold
        if (dice := model.training["validation_dice"]) is not None:
            counts = f"{len(rows)} of {len(self.validation_cases)}"
            notices.append(f"Validation Dice {dice:.3f} on {counts} validation cases.")
        if model.threshold != default_threshold:
            notices.append(f"That is at a threshold of {default_threshold}. Validation then chose {model.threshold}.")
        if rows and self.plan.task == "lesions":
            false_rate = search.get_false_lesion_rate(model.threshold, model.min_size)
            seconds = fmean(row["seconds"] for row in rows)
            notices.append(
                f"Per scan: {false_rate:.1f} false lesions, and {seconds:.1f} s without reading and writing."
            )
        if warnings := get_validation_warnings(model):
            remedy = "Add patients." if dice is None else "Check the labels, add cases, or raise --max-minutes."
            notices += [*warnings, f"All results of this model will be doubtful. {remedy}"]
        if model.samples_only:
            notices.append("This model has seen only the built-in samples, and rejects other scans.")
        report = self.run.directory / "report.html"
        write_training_report(
            report, plan=self.plan.to_settings(), history=self.monitor.history, examples=examples, notices=notices
        )
        paths = [f"Model: {self.run.model_directory}", f"Report: {report}"]
        logger.info("\n".join([f"Trained for {model.training['steps']} steps.", *notices, *paths]))

    def _write_out_of_fold_scores(self) -> None:
        folds, table = list_trained_folds(self.run.root), get_run_directory(self.run.root) / "out_of_fold.csv"
        paths = [find_run_directory(fold) / "validation.json" for fold in folds]
        rows = [row for path in paths if path.exists() for row in read_json(path)]
        write_csv(table, rows, ["case", "patient", "fold", "dice"])
        logger.info(
            f"Out-of-fold Dice {fmean(row['dice'] for row in rows):.3f} over {len(rows)} cases, from "
            f"{len(folds)} of {self.run.folds} folds: {table}"
        )
