"""A run's progress bar, TensorBoard logs and the history that the report draws."""

import math
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from data_prep.utils.console import is_main_process
from data_prep.utils.storage import write_json
from pipeline.training.handlers.learning_rate import LearningRateHandler

_CURVE_POINT_COUNT = 200


class ProgressHandler:
    """Records progress by the schedule's step count, which unlike the engine's continues when a run resumes."""

    def __init__(self, schedule: LearningRateHandler, directory: Path) -> None:
        self.schedule, self.directory = schedule, directory
        self.history: dict[str, list[dict[str, float]]] = {"steps": [], "validation": []}
        self._losses: list[float] = []
        self._postfix: dict[str, str] = {}

    def attach(self, engine: Engine) -> None:
        if is_main_process():
            engine.add_event_handler(Events.STARTED, self._open_outputs)
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._record_step)

    def record_dice(self, dice: float) -> None:
        self._record_values("validation", dice=dice)

    def close(self) -> None:
        self._bar.close()
        self._tensorboard.close()
        write_json(self.directory / "history.json", self.history)

    def state_dict(self) -> dict[str, Any]:
        return self.history

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state

    def _open_outputs(self) -> None:
        self._tensorboard = SummaryWriter(
            str(self.directory / "tensorboard"), purge_step=self.schedule.step + 1, flush_secs=20
        )
        self._bar = tqdm(
            desc="Training",
            total=1,
            initial=self.schedule.progress,
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            mininterval=1,
            miniters=0,
            smoothing=0,
        )

    def _record_step(self, engine: Any) -> None:
        if math.isfinite(loss := engine.state.output["loss"].item()):
            self._losses.append(loss)
        if self._losses and int(self.schedule.progress * _CURVE_POINT_COUNT) > int(self._bar.n * _CURVE_POINT_COUNT):
            rate = engine.optimizer.param_groups[0]["lr"]
            self._record_values("steps", loss=sum(self._losses) / len(self._losses), learning_rate=rate)
            self._losses.clear()
        self._bar.update(self.schedule.progress - self._bar.n)

    def _record_values(self, series: str, **values: float) -> None:
        self.history[series].append({"step": self.schedule.step, "seconds": self.schedule.seconds, **values})
        for name, value in values.items():
            self._tensorboard.add_scalar(name, value, self.schedule.step)
        self._postfix |= {name: f"{values[name]:.3f}" for name in ("loss", "dice") if name in values}
        self._bar.set_postfix(self._postfix, step=self.schedule.step, refresh=False)
