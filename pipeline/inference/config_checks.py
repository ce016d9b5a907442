"""Rejects a config, such as a copy from an earlier release, that would run a model without a step that it needs."""

from typing import Any

from monai.transforms import Compose

from data_prep.errors import InputError
from pipeline.geometry.windows import get_plane_orders
from pipeline.inference.inferer import SlabInferer
from pipeline.model.plan import Plan
from pipeline.transforms.intensity import NormalizeChanneld
from pipeline.transforms.preprocessing import ToNetworkGridd

_REMEDY = "Copy the config again from this release's bundle, or export the model again."


def validate_preprocessing(plan: Plan, preprocessing: Any, inferer: Any) -> None:
    """Raise ``InputError`` unless ``preprocessing`` and ``inferer`` have each step that ``plan`` names."""
    _get_transform(preprocessing, ToNetworkGridd)
    normalization = _get_transform(preprocessing, NormalizeChanneld)
    for name in ("window", "flatten_shading"):
        if (actual := getattr(normalization, name)) != (expected := getattr(plan.channel, name)):
            raise InputError(f"The model needs {name}={expected}, but the config has {actual}. {_REMEDY}")
    if isinstance(inferer, SlabInferer) and inferer.orders != get_plane_orders(plan.stage.all_planes):
        raise InputError(
            f"The model needs all_planes={plan.stage.all_planes}, which the config's inferer lacks. {_REMEDY}"
        )
    if plan.coarse_stage and getattr(inferer, "proposer", None) is None:
        raise InputError(f"The model is a cascade, which the config's inferer cannot run. {_REMEDY}")


def _get_transform[T](chain: Any, expected: type[T]) -> T:
    for transform in Compose([chain]).flatten().transforms:
        if isinstance(transform, expected):
            return transform
    raise InputError(f"The model needs the transform {expected.__name__}, which the config lacks. {_REMEDY}")
