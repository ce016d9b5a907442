"""Models for other programs."""

import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from monai.data import save_net_with_metadata

from data_prep.errors import InputError
from data_prep.utils.storage import read_json, write_atomically, write_json
from pipeline import bundle
from pipeline.model import Model, save_tensors
from pipeline.model.paths import WEIGHTS
from pipeline.workflows import open_workflow


def export_model(directory: Path, to: str, out: Path) -> None:
    """Write the model in ``directory`` to ``out`` as ``bundle``, ``onnx`` or ``torchscript``."""
    model = Model.load(directory)
    if out.exists():
        raise InputError(f"{out} already exists. Name a new path, or delete it.")
    {"bundle": _export_bundle, "onnx": _export_onnx, "torchscript": _export_torchscript}[to](directory, model, out)


def _export_onnx(directory: Path, model: Model, out: Path) -> None:
    import onnx

    prefixes = ["coarse_", ""][-len(model.plan.stages) :]
    dynamic_axes: dict[str, dict[int, str]] = {}
    for prefix, stage in zip(prefixes, model.plan.stages, strict=True):
        names = enumerate(["slices", "rows", "columns"][-stage.spatial_dims :], 2)
        axes = {0: f"{prefix}batch"} | {index: prefix + name for index, name in names}
        dynamic_axes |= {f"{prefix}image": axes, f"{prefix}logits": axes}
    with write_atomically(out) as partial:
        torch.onnx.export(
            _load_for_tracing(model),
            _create_example_inputs(model),
            partial,
            input_names=[f"{prefix}image" for prefix in prefixes],
            output_names=[f"{prefix}logits" for prefix in prefixes],
            dynamic_axes=dynamic_axes,
            dynamo=False,
        )
        graph = onnx.load(partial)
        onnx.helper.set_model_props(graph, {"dualclaw": json.dumps(_build_metadata(model)["dualclaw"])})
        onnx.save(graph, partial, format="protobuf")


def _export_torchscript(directory: Path, model: Model, out: Path) -> None:
    with torch.no_grad():
        traced = torch.jit.trace(_load_for_tracing(model), _create_example_inputs(model))
    config = json.dumps(_build_literal_config(directory, model)).encode()
    buffer = io.BytesIO()
    save_net_with_metadata(
        traced, buffer, meta_values=_build_metadata(model), more_extra_files={"inference.json": config}
    )
    with write_atomically(out) as partial, ZipFile(buffer) as source, ZipFile(partial, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # These hold the tracer's stack frames, with local paths.
                target.writestr(f"{out.stem}/{name.partition('/')[2]}", source.read(name))


def _export_bundle(directory: Path, model: Model, out: Path) -> None:
    source = _find_source_bundle(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
        root = Path(scratch) / "bundle"
        write_json(root / "configs/inference.json", _build_literal_config(directory, model))
        write_json(root / "configs/metadata.json", _build_metadata(model))
        shutil.copy(source / "configs/logging.conf", root / "configs")
        shutil.copy(source / "LICENSE", root)
        shutil.copytree(source / "docs", root / "docs")
        for member in model.members:
            target = root / "models" / (member.name if len(model.members) > 1 else "")
            target.mkdir(parents=True)
            shutil.copy(member / WEIGHTS, target)
            Model.load(member).write_description(target)
        if len(model.members) > 1:
            save_tensors(root / "models" / WEIGHTS, model.load_network().state_dict())
        root.rename(out)


def _find_source_bundle(model: Model) -> Path:
    return bundle.get_bundle_root(bundle.select_bundle(model.plan.task))


class _BothStages(torch.nn.Module):
    """A cascade with an input and an output for each stage, since a trace follows only one branch."""

    def __init__(self, cascade: torch.nn.Module) -> None:
        super().__init__()
        self.cascade = cascade

    def forward(self, coarse_image: torch.Tensor, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.cascade(coarse_image), self.cascade(image)


def _load_for_tracing(model: Model) -> torch.nn.Module:
    return _BothStages(model.load_network()).eval() if model.plan.coarse_stage else model.load_network()


def _create_example_inputs(model: Model) -> tuple[torch.Tensor, ...]:
    arguments = map(model.plan.get_network_arguments, model.plan.stages)
    sizes = {2: (64, 96), 3: (32, 32, 48)}
    return tuple(torch.zeros(2, stage["in_channels"], *sizes[stage["spatial_dims"]]) for stage in arguments)


def _build_literal_config(directory: Path, model: Model) -> dict[str, Any]:
    """``inference.json``, with the value in place of each expression that looks a setting up in the model."""
    parser = open_workflow(_find_source_bundle(model).name, ["inference.json"], model_dir=directory).parser

    def resolve_lookups(path: str, item: Any) -> Any:
        if isinstance(item, dict):
            return {key: resolve_lookups(f"{path}#{key}", value) for key, value in item.items()}
        if isinstance(item, list):
            return [resolve_lookups(f"{path}#{index}", value) for index, value in enumerate(item)]
        is_lookup = isinstance(item, str) and item.startswith("$") and ("@plan." in item or "@model." in item)
        return parser.get_parsed_content(path) if is_lookup else item

    config = read_json(_find_source_bundle(model) / "configs/inference.json")
    del config["plan"]
    config |= {name: resolve_lookups(name, config[name]) for name in ("preprocessing", "inferer", "postprocessing")}
    plan = model.plan
    stages = [{"_target_": "networks.get_network", **plan.get_network_arguments(stage)} for stage in plan.stages]
    network = {"_target_": "pipeline.model.cascade.Cascade", "stages": stages} if plan.coarse_stage else stages[0]
    ensemble = {"_target_": "pipeline.model.ensemble.Ensemble", "members": [network] * len(model.members)}
    config["network"]["network"] = config["network_def"]
    return config | {
        "bundle_root": "$bundle.get_config_root()",
        "network_def": network if len(model.members) == 1 else ensemble,
    }


def _build_metadata(model: Model) -> dict[str, Any]:
    plan, metadata = model.plan, read_json(_find_source_bundle(model) / "configs/metadata.json")
    multiples = plan.stage.size_multiples
    image, pred = metadata["network_data_format"]["inputs"]["image"], metadata["network_data_format"]["outputs"]["pred"]
    if plan.task == "lesions":
        sources = ["slice", *(f"coarse {label}, slice" for label in plan.labels if plan.coarse_stage)]
        offsets = range(-plan.stage.context, plan.stage.context + 1)
        names = [f"{source} {offset:+}" for source in sources for offset in offsets]
        image["channel_def"] = {str(index): name for index, name in enumerate(names)}
    if plan.modality in ("mr", "slices"):
        image |= {"format": "magnitude", "modality": plan.modality.upper(), "value_range": []}
    image |= {"num_channels": plan.in_channels, "spatial_shape": [f"{multiple}*n" for multiple in multiples]}
    channels = plan.labels if plan.out_channels == 1 else ["background", *plan.labels]
    pred |= {"num_channels": plan.out_channels, "spatial_shape": image["spatial_shape"]}
    pred["channel_def"] = {str(index): name for index, name in enumerate(channels)}
    cases = (
        "only the built-in synthetic samples" if model.samples_only else f"{model.trained_on['training_cases']} cases"
    )
    settings = {"threshold": model.threshold, "min_size": model.min_size, "samples_only": model.samples_only}
    return metadata | {
        "description": f"A {plan.stage.architecture} trained with dualclaw on {cases}.",
        "dualclaw": {
            "plan": plan.to_settings(),
            "size_multiple": multiples[-1],
            "size_multiples": multiples,
            **settings,
        },
    }
