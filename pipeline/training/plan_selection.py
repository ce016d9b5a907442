"""The plan of a run: stored by an interrupted one, inherited from another model, or new."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import networks
from data_prep.errors import InputError
from data_prep.utils.console import is_main_process
from data_prep.utils.storage import read_json, write_json
from networks.registry import supports_imagenet_weights
from pipeline.model import Model
from pipeline.model.paths import list_trained_folds
from pipeline.model.plan import Plan
from pipeline.planning.fingerprint import PLANES
from pipeline.planning.planner import choose_settings
from pipeline.runtime.options import parse_option, parse_overrides
from pipeline.training.fingerprint_cache import compute_fingerprints
from pipeline.training.run import TrainingRun

logger = logging.getLogger(__name__)

# The settings that the parent's weights depend on.
_INHERITED_SETTINGS = (
    *("architecture", "width", "network_options", "deep_supervision", "context"),
    *("spatial_dims", "planar_levels", "coarse_stage"),
    *("axes", "spacing", "window", "flatten_shading"),
)


def make_plan(
    run: TrainingRun,
    *,
    flop: float,
    architecture: str,
    overrides: dict[str, Any],
    pretrained: Any = False,
    init_from: Path | str | None = None,
) -> Plan:
    """The plan of an interrupted run, or else a new one for ``flop`` operations, saved as ``plan.json``."""
    path, dataset = run.directory / "plan.json", run.dataset
    if run.checkpoint.exists():
        return Plan.from_settings(read_json(path))
    if architecture not in (architectures := networks.list_networks()):
        raise InputError(f"There is no architecture {architecture!r}. Choose from {', '.join(architectures)}.")
    settings = {"architecture": architecture, "modality": dataset.modality, **parse_overrides(overrides)}
    if parse_option("pretrained", pretrained):
        settings = _apply_imagenet_settings(settings, init_from)
    if init_from is not None:
        settings = _apply_parent_settings(settings, Model.load(init_from).plan.to_settings())
    settings = _get_ensemble_settings(run) | settings
    native_axes = Counter(case.native_axes for case in compute_fingerprints(run, PLANES[0]))
    settings.setdefault("axes", native_axes.most_common(1)[0][0])
    plan = choose_settings(
        compute_fingerprints(run, settings["axes"]),
        flop=flop,
        labels=list(dataset.label_names.values()),
        label_values=[dataset.label_values[label] for label in dataset.label_names],
        **settings,
    )
    if is_main_process():
        write_json(path, plan.to_settings())
    stages = (
        f"{stage.architecture} of width {stage.width}, {stage.batch_size} patches of {stage.patch_size} a step, "
        f"spacing {stage.spacing}"
        for stage in plan.stages
    )
    logger.info(f"Plan: {'; then in its regions '.join(stages)}. All settings are in {path}.")
    return plan


def _apply_imagenet_settings(settings: dict[str, Any], init_from: Path | str | None) -> dict[str, Any]:
    is_compatible = supports_imagenet_weights(settings["architecture"]) and settings.get("width", 64) == 64
    if not is_compatible or settings["modality"] != "photo" or init_from is not None:
        raise InputError(
            "--pretrained loads a ResNet-34: it needs photos, claw_unet, resunet or resunet_attention at width 64, "
            "and no --init_from."
        )
    defaults = {"learning_rate": 1e-3, "flatten_shading": False}  # ImageNet's images keep their shading.
    return defaults | settings | {"width": 64, "network_options": {"shortcut": "projection"}}


def _apply_parent_settings(settings: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
    if parent["modality"] != settings["modality"]:
        raise InputError(f"--init_from names a model for {parent['modality']}, but the data is {settings['modality']}.")
    for name in ("width", "context", "deep_supervision", "spatial_dims"):
        if settings.get(name, parent[name]) != parent[name]:
            raise InputError(f"--{name} cannot differ from the {parent[name]} of the --init_from model.")
    defaults = {name: parent[name] for name in _INHERITED_SETTINGS} | {"learning_rate": parent["learning_rate"] / 3}
    if coarse := parent["coarse_stage"]:
        defaults["coarse_stage"] = coarse | {"learning_rate": coarse["learning_rate"] / 3}
    return defaults | settings | {"architecture": parent["architecture"]}


def _get_ensemble_settings(run: TrainingRun) -> dict[str, Any]:
    """The settings that all folds must have in common. Another budget, machine or release would plan others."""
    for fold in list_trained_folds(run.root):
        if fold != run.model_directory:
            model = Model.load(fold)
            if model.samples_only == run.dataset.synthetic and model.plan.modality == run.dataset.modality:
                settings = model.plan.to_settings()
                return {name: settings[name] for name in (*_INHERITED_SETTINGS, "all_planes")}
    return {}
