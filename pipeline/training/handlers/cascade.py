"""The two stages of a cascade in one run."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from scipy import ndimage
from torch import nn
from tqdm import tqdm

from data_prep.utils.console import is_main_process
from networks.fusion import for_inference
from pipeline.geometry.components import label_components
from pipeline.geometry.grid import threshold_probabilities, zoom_volume
from pipeline.inference.cascade import threshold_proposals
from pipeline.inference.inferer import SlabInferer
from pipeline.model.plan import Plan
from pipeline.runtime.devices import run_main_process_first
from pipeline.training.cache import MappedDataset
from pipeline.training.handlers.checkpoint import CheckpointHandler
from pipeline.training.patches import PatchDataset, Proposals

# A coarse voxel is foreground from this coverage. Below one half, a lesion of a few voxels does not vanish.
_MIN_COVERAGE = 0.3
# A small false region gets nearly as many of the patches as a large true one.
_POINTS_PER_REGION = 32


class CascadeHandler:
    """Trains the first stage on downsampled cases, and then the last on what the first proposes in them.

    The false proposals are the last stage's hard negatives. For a plan with one stage, it does nothing.

    Args:
        directory: Holds the first stage's probabilities until the run ends. They are recomputed when it resumes.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        patches: PatchDataset,
        checkpoint: CheckpointHandler,
        network: nn.Module,
        device: torch.device | str,
        dtype: torch.dtype,
        directory: Path,
    ) -> None:
        self.plan, self.patches, self.checkpoint, self.directory = plan, patches, checkpoint, directory
        self.network, self.device, self.dtype = network, device, dtype
        self.cases, self.schedule = patches.cases, checkpoint.schedule
        self._settings = dict(plan.proposal_settings or {})
        self._zoom = self._settings.pop("zoom", None)

    def attach(self, engine: Engine) -> None:
        if self.plan.coarse_stage:
            engine.add_event_handler(Events.STARTED, self._start_first_stage)
            engine.add_event_handler(Events.STARTED | Events.ITERATION_COMPLETED, self._start_last_stage)
            engine.add_event_handler(Events.COMPLETED, self._delete_proposals)

    def _start_first_stage(self) -> None:
        indices = {item["image"]: index for index, item in enumerate(self.cases.data)}

        def downsample_case(item: dict[str, Any]) -> dict[str, torch.Tensor]:
            image, label = (self.cases[indices[item["image"]]][key] for key in ("image", "label"))
            coverage = torch.cat([zoom_volume(label == value, self._zoom) for value in self.plan.label_names])
            label = threshold_probabilities(coverage, _MIN_COVERAGE)[None]
            return {"image": zoom_volume(image, self._zoom), "label": label}

        description = (self.cases.transform_description, self._zoom, _MIN_COVERAGE)
        self._coarse_cases = MappedDataset.build_cache(
            self.cases.data, downsample_case, self.cases.cache_dir, description
        )
        self.patches.select_stage(self.plan.stages[0], self._coarse_cases)
        self.schedule.restart_clock()

    def _start_last_stage(self, engine: Engine) -> None:
        if self.schedule.is_coarse or self.patches.stage is self.plan.stage:
            return
        self.checkpoint.save_state()  # A rollback must not change the stage that made the proposals.
        paths = [self.directory / f"{index}.npy" for index in range(len(self.cases))]
        with run_main_process_first():
            if is_main_process():
                self._write_proposals(paths)
        proposals = [self._sample_proposals(index, path) for index, path in enumerate(paths)]
        self.patches.select_stage(self.plan.stage, self.cases, proposals)
        engine.set_data(engine.state.dataloader)  # type: ignore[arg-type]  # Drops the prefetched batches.
        self.schedule.restart_clock()

    def _write_proposals(self, paths: list[Path]) -> None:
        network = for_inference(self.network, self.device, self.dtype)
        inferer = SlabInferer(**self._settings, context=0, device=self.device)
        self.directory.mkdir(exist_ok=True)
        for index, path in enumerate(tqdm(paths, "Proposing regions", unit="case", delay=2, leave=False)):
            np.save(path, inferer(self._coarse_cases[index]["image"], network).numpy())

    def _sample_proposals(self, index: int, path: Path) -> Proposals:
        components, _ = label_components(threshold_proposals(torch.from_numpy(np.load(path))))
        random, points = np.random.default_rng(index), [np.empty((0, 3))]
        for voxels in ndimage.value_indices(components, ignore_value=0).values():
            points.append(random.permutation(np.column_stack(voxels))[:_POINTS_PER_REGION])
        scale = np.divide(self.cases.map_arrays(index)["label"].shape[1:], components.shape)
        return Proposals(path, ((np.concatenate(points) + 0.5) * scale).astype(int))

    def _delete_proposals(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
