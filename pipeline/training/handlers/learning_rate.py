"""The budget of a run, and its learning rate schedule."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch.optim import Optimizer

from pipeline.model.plan import Stage
from pipeline.runtime.devices import estimate_flops, reduce_max, resolve_device
from pipeline.runtime.options import parse_option

logger = logging.getLogger(__name__)

_DEFAULT_MINUTES = {"sample": 3.5, "cpu": 15, "cuda": 30}
# Nominal, not measured, so that the same command makes the same plan.
_SECONDS_PER_STEP = {"cpu": 0.45, "cuda": 0.03}
_WARMUP_FRACTION = 0.04
# Of a cascade's schedule, the fraction for its first stage.
_COARSE_FRACTION = 0.25
# Training gets this fraction of the minutes even if preparing the data has used them up.
_MIN_TRAINING_FRACTION = 0.25


class Budget:
    """How long the run may take: in minutes from the start of the command, in epochs, or whichever ends first.

    Attributes:
        flop: The operations that the tighter limit affords. The planner sizes the network by it.
        time_flop: The operations that the minutes afford, or the default minutes. Validation takes a fraction of it.
    """

    steps_per_epoch = 50

    def __init__(
        self, *, max_minutes: float | None, max_epochs: int | None, samples_only: bool, device: torch.device | str
    ) -> None:
        parse_option("max_minutes", max_minutes)
        parse_option("max_epochs", max_epochs)
        device_type = resolve_device(device).type
        default_minutes = _DEFAULT_MINUTES["sample" if samples_only else device_type]
        self.seconds = 60 * (max_minutes or default_minutes) if max_minutes or not max_epochs else None
        self.steps = max_epochs * self.steps_per_epoch if max_epochs else None
        step_seconds = self.steps and self.steps * _SECONDS_PER_STEP[device_type]
        self.flop = min(filter(None, (self.seconds, step_seconds))) * estimate_flops(device)
        self.time_flop = 60 * (max_minutes or default_minutes) * estimate_flops(device)
        limits = [f"{self.seconds / 60:g} minutes" if self.seconds else "", f"{self.steps} steps" if self.steps else ""]
        hint = "" if max_minutes or max_epochs else " Set another with --max_minutes."
        logger.info(f"Budget: {' or '.join(filter(None, limits))} on {device}.{hint}")


class LearningRateHandler:
    """Warms the learning rate up, decays it linearly to zero over the budget, and then terminates the run.

    Each stage of a cascade has such a schedule over its part of the budget.

    Args:
        stages: The plan's stages, for their learning rates.
        started: When the command began, on ``time.monotonic``.

    Attributes:
        progress: The fraction of the budget that is spent.
        learning_rate: The last stage's peak rate. A rollback lowers it, and the other stage's in proportion.
        reserved_seconds: Seconds to leave for what follows the last step.
    """

    def __init__(self, budget: Budget, optimizer: Optimizer, stages: Sequence[Stage], started: float) -> None:
        self.budget, self.optimizer, self.stages, self.started = budget, optimizer, stages, started
        self.learning_rate, self._first_step = stages[-1].learning_rate, 0
        self._coarse_fraction = _COARSE_FRACTION if len(stages) > 1 else 0.0
        self.step, self.progress, self.reserved_seconds, self._previous_seconds = 0, 0.0, 0.0, 0.0
        self._deadline = self._last_tick = 0.0

    @property
    def seconds(self) -> float:
        """The elapsed time, including that of interrupted commands."""
        return self._previous_seconds + time.monotonic() - self.started

    @property
    def is_coarse(self) -> bool:
        """Whether the first stage of a cascade is being trained."""
        return self.progress < self._coarse_fraction

    def restart_clock(self) -> None:
        """Spread the rest of the schedule over the time that is left, after a long pause between two steps."""
        self._last_tick = self.seconds

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._set_deadline)
        engine.add_event_handler(Events.ITERATION_STARTED, self._set_learning_rate)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._update_progress)

    def state_dict(self) -> dict[str, Any]:
        state = {"step": self.step, "progress": self.progress, "seconds": self.seconds, "rate": self.learning_rate}
        return state | {"first_step": self._first_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.progress = state["step"], state["progress"]
        self._first_step = state.get("first_step", 0)  # Released checkpoints have one stage, and lack it.
        self._previous_seconds, self.learning_rate = state["seconds"], state["rate"]

    def _set_deadline(self) -> None:
        self._last_tick = self.seconds
        if total := self.budget.seconds:
            self._deadline = max(total, self.seconds + _MIN_TRAINING_FRACTION * total * (1 - self.progress))
            if self._deadline > total + 1:
                logger.info(f"Preparing took most of the budget: {self._deadline - total:.0f} s are added.")

    def _set_learning_rate(self) -> None:
        rate, progress = self.learning_rate, (self.progress - self._coarse_fraction) / (1 - self._coarse_fraction)
        if self.is_coarse:
            rate *= self.stages[0].learning_rate / self.stages[-1].learning_rate
            progress = self.progress / self._coarse_fraction
        warmup_factor = min(1, max((self.step - self._first_step + 1) / 100, progress / _WARMUP_FRACTION))
        for group in self.optimizer.param_groups:
            group["lr"] = rate * warmup_factor * (1 - progress)

    def _update_progress(self, engine: Engine) -> None:
        self.step += 1
        progress = self.step / self.budget.steps if self.budget.steps else 0.0
        if self.budget.seconds:
            # The remaining schedule is spread over the remaining time, so progress is continuous and monotonic.
            now = self.seconds
            remaining_seconds = max(
                self._deadline - min(self.reserved_seconds, self.budget.seconds * 0.2) - self._last_tick, 1e-9
            )
            progress = max(progress, self.progress + (1 - self.progress) * (now - self._last_tick) / remaining_seconds)
            self._last_tick = now
        was_coarse, self.progress = self.is_coarse, min(1.0, reduce_max(progress))
        if was_coarse and not self.is_coarse:
            self._first_step = self.step
        if self.progress == 1:
            engine.terminate()
