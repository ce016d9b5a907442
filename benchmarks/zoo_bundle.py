"""The baseline of ``segment_ct``: a bundle in the style of MONAI's model zoo, with the same weights and geometry."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.attention import use_einsum
from pipeline.model import Model


def load_network(model: str) -> torch.nn.Module:
    return use_einsum(Model.load(model).load_network())


def stack_neighbours(image: torch.Tensor, context: int) -> torch.Tensor:
    indices = torch.arange(image.shape[1])
    return torch.cat([image[:, (indices + step).clamp(0, len(indices) - 1)] for step in range(-context, context + 1)])


def build_config(model_dir: Path, series: Path, output_directory: Path, window: list[int]) -> dict[str, Any]:
    model = Model.load(model_dir)
    plan = model.plan
    assert plan.channel.window is not None and plan.out_channels == 1, "the baseline supports only CT with one label"
    assert not plan.stage.all_planes, "the baseline uses one plane: train the model with --all-planes false"
    assert plan.stage.spatial_dims == 2 and not plan.coarse_stage, "the baseline supports only one 2D stage"
    scale = {
        "a_min": plan.channel.window[0],
        "a_max": plan.channel.window[1],
        "b_min": -2.0,
        "b_max": 2.0,
        "clip": True,
    }
    stack = {"_target_": f"{__name__}.stack_neighbours", "_mode_": "callable", "context": plan.stage.context}
    invert = {"transform": "@inverse", "orig_keys": "image", "nearest_interp": False}
    save = {"output_dir": str(output_directory), "output_dtype": "uint8", "resample": False, "separate_folder": False}
    return {
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network": {"_target_": f"{__name__}.load_network", "model": str(model_dir)},
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [
                {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
                {"_target_": "Orientationd", "keys": "image", "axcodes": plan.stage.axes},
                {"_target_": "Spacingd", "keys": "image", "pixdim": plan.stage.spacing, "mode": "bilinear"},
                {"_target_": "ScaleIntensityRanged", "keys": "image", **scale},
                {"_target_": "Lambdad", "keys": "image", "func": stack, "track_meta": False},
            ],
        },
        "dataset": {"_target_": "Dataset", "data": [{"image": str(series)}], "transform": "@preprocessing"},
        "inferer": {"_target_": "SliceInferer", "roi_size": window, "sw_batch_size": 4, "overlap": 0.25},
        "inverse": {"_target_": "Compose", "transforms": "$@preprocessing.transforms[:-1]"},
        "postprocessing": {
            "_target_": "Compose",
            "transforms": [
                {"_target_": "Activationsd", "keys": "pred", "sigmoid": True},
                {"_target_": "Invertd", "keys": "pred", **invert},
                {"_target_": "AsDiscreted", "keys": "pred", "threshold": model.threshold},
                {"_target_": "SaveImaged", "keys": "pred", **save},
            ],
        },
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
            "network": "$@network.to(@device)",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
        },
        "run": ["$@evaluator.run()"],
    }
