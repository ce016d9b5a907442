"""Validation during training, on as many cases as the budget allows."""

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import Evaluator
from monai.handlers import ValidationHandler

from data_prep.utils.console import is_main_process
from networks import get_network
from networks.cost import flops_per_pixel
from pipeline.geometry.windows import get_plane_orders
from pipeline.model.plan import Plan
from pipeline.training.cache import MappedDataset
from pipeline.training.handlers.learning_rate import Budget
from pipeline.training.handlers.progress import ProgressHandler

# Decoding, resampling and scoring a voxel take as long as this many operations of a network.
_FLOP_PER_SCAN_VOXEL = 8e3
# The proposed regions hold about this many times the voxels of the box around the labels and its margin.
_REGION_FACTOR = 2


def estimate_budget_fractions(cases: MappedDataset, plan: Plan, budget: Budget) -> np.ndarray:
    """The fraction of the budget that segmenting each case takes."""
    arguments = [plan.get_network_arguments(stage) for stage in plan.stages]
    with torch.random.fork_rng([]):
        flops = [flops_per_pixel(get_network(**values), values["in_channels"], 64) for values in arguments]
    costs = []
    for arrays in map(cases.map_arrays, range(len(cases))):
        voxel_count = region_count = arrays["label"].size
        scan_flops = _FLOP_PER_SCAN_VOXEL
        if proposal := plan.proposal_settings:
            scan_flops += flops[0] * np.prod(proposal["zoom"])
            extent = np.ptp(arrays["points"][:, 1:], axis=0) if len(arrays["points"]) else 0
            margin = np.array([1, *plan.stage.patch_size][-3:]) / 2
            region_count = min(voxel_count, int(_REGION_FACTOR * np.prod(extent + margin)))
        plane_count = len(get_plane_orders(plan.stage.all_planes))
        costs.append(voxel_count * scan_flops + region_count * plane_count * flops[-1])
    return np.array(costs) / budget.time_flop


def select_cases_within_budget(case_costs: np.ndarray, limit: float) -> list[int]:
    """The first cases that together stay under ``limit``; at least one, if there is any."""
    return list(range(min(len(case_costs), max(1, int((case_costs.cumsum() <= limit).sum())))))


class BudgetValidationHandler(ValidationHandler):
    """Validates at equal intervals of the budget, within ``budget_fraction`` of it, for the learning curve."""

    def __init__(
        self, validator: Evaluator, monitor: ProgressHandler, case_costs: np.ndarray, budget_fraction: float
    ) -> None:
        super().__init__(interval=1, validator=validator)
        self.monitor, self.evaluator = monitor, validator
        cost = case_costs[list(validator.data_loader.sampler)].sum()  # type: ignore[union-attr]
        self.interval_count = 1 + (min(19, int(budget_fraction / cost)) if cost else 0)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._start_intervals)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    def _start_intervals(self) -> None:
        self._last_interval = int(self.monitor.schedule.progress * self.interval_count)

    def __call__(self, engine: Engine) -> None:
        interval = int(self.monitor.schedule.progress * self.interval_count)
        if self._last_interval < interval < self.interval_count:
            self._last_interval = interval
            if self.monitor.schedule.is_coarse:
                return
            self.evaluator.run()  # In every process, since MONAI's metrics wait for them all.
            if is_main_process():
                self.monitor.record_dice(self.evaluator.state.metrics[self.evaluator.state.key_metric_name])
