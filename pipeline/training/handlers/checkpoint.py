"""The checkpoint from which an interrupted run resumes, and to which a diverged one rolls back."""

import logging
import pickle
import time
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.optim import Optimizer

from data_prep.errors import InputError
from data_prep.utils.console import is_main_process
from pipeline.model import save_tensors
from pipeline.runtime.devices import reduce_max
from pipeline.training.handlers.learning_rate import LearningRateHandler
from pipeline.training.handlers.progress import ProgressHandler

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAX_ROLLBACKS = 3


def has_finite_weights(network: nn.Module) -> bool:
    return all(value.isfinite().all() for value in network.state_dict().values())


class CheckpointHandler:
    """Saves the training state to ``path`` every ``seconds``, and restores it after a NaN loss.

    MONAI's ``CheckpointSaver`` counts in steps, whose length depends on the machine, and would save NaN weights.
    """

    def __init__(
        self,
        path: Path,
        *,
        network: nn.Module,
        optimizer: Optimizer,
        schedule: LearningRateHandler,
        monitor: ProgressHandler,
        seconds: float,
    ) -> None:
        self.path, self.network, self.schedule, self.seconds = path, network, schedule, seconds
        self.components: dict[str, Any] = {
            "network": network,
            "optimizer": optimizer,
            "schedule": schedule,
            "monitor": monitor,
        }
        self._saved_at, self._rollback_count = time.monotonic(), 0

    def resume_run(self) -> None:
        """Load the checkpoint, if there is one."""
        if self.path.exists():
            self._load_state(*self.components)
            step, seconds = self.schedule.step, self.schedule.seconds
            logger.info(f"Resuming from step {step}, with {seconds:.0f} s of the budget spent.")

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self.save_state)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._check_step)

    def _check_step(self, engine: Any) -> None:
        is_last = self.schedule.progress == 1
        is_due = time.monotonic() - self._saved_at > self.seconds
        is_valid = engine.state.output["loss"].isfinite() and (
            not (is_due or is_last) or has_finite_weights(self.network)
        )
        if reduce_max(float(not is_valid)):
            self._restore_checkpoint(is_last)
        elif is_due and not is_last:
            self.save_state()

    def _restore_checkpoint(self, is_last: bool) -> None:
        self._rollback_count += 1
        if self._rollback_count > _MAX_ROLLBACKS or is_last:
            raise InputError(
                f"The loss became NaN at step {self.schedule.step}, and no model was written. Run the same command to "
                f"resume from the last checkpoint, or delete {self.path} and give a lower --learning_rate."
            )
        self._load_state("network", "optimizer")
        self.schedule.learning_rate /= 2
        logger.info(f"The loss became NaN at step {self.schedule.step}: restoring the checkpoint, at half the rate.")
        self.save_state()

    def save_state(self) -> None:
        if is_main_process():
            state = {name: component.state_dict() for name, component in self.components.items()}
            save_tensors(self.path, {"format_version": FORMAT_VERSION, **state})
        self._saved_at = time.monotonic()

    def _load_state(self, *names: str) -> None:
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except RuntimeError, pickle.UnpicklingError, EOFError:
            raise InputError(f"{self.path} is corrupt. Delete it to train from the start.") from None
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer dualclaw. Upgrade to resume it.")
        for name in names:
            self.components[name].load_state_dict(state[name])


class ResumeHandler:
    """Loads the checkpoint when the run starts. It precedes the handlers whose state it restores."""

    def __init__(self, checkpoint: CheckpointHandler) -> None:
        self.checkpoint = checkpoint

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self.checkpoint.resume_run)
