"""The options of the bundle configs, each declared once, for the command line and for MONAI's runner alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from data_prep.errors import InputError
from data_prep.options import CONVERT_OPTIONS, Options
from data_prep.utils.options import Option

Positive = Annotated[float, Meta(gt=0, lt=1e12)]
Count = Annotated[int, Meta(gt=0, lt=10**12)]
Index = Annotated[int, Meta(ge=0, lt=10**12)]
# Lists, since msgspec 0.23 crashes on the union of a constrained number and a tuple of fixed length.
Spacing = Annotated[list[Positive], Meta(min_length=3, max_length=3)]
Size = Annotated[list[Count], Meta(min_length=2, max_length=3)]
HounsfieldRange = Annotated[list[Annotated[float, Meta(gt=-1e5, lt=1e12)]], Meta(min_length=2, max_length=2)]

# These override the planner's choices.
PLAN_OPTIONS = {
    "spacing": Option(
        Positive | Spacing | Literal["native"],
        "the network's pixel size in mm, or in source pixels for photos; or slices,rows,columns; or 'native'",
    ),
    "hu_range": Option(HounsfieldRange, "the lowest and highest HU that the network sees", "LOW,HIGH"),
    "flatten_shading": Option(bool, "whether low-frequency illumination is attenuated in each image"),
    "axes": Option(Literal["SPL", "PIL", "LIP"], "the slices' plane: SPL axial, PIL coronal or LIP sagittal"),
    "spatial_dims": Option(Annotated[int, Meta(ge=2, le=3)], "2 for a network on slices, 3 for one on volumes", "2|3"),
    "cascade": Option(bool, "whether a coarse network first proposes the regions to segment"),
    "context": Option(Index, "the number of neighbouring slices on each side that are input channels"),
    "all_planes": Option(bool, "whether axial, coronal and sagittal predictions are averaged"),
    "width": Option(Annotated[int, Meta(ge=4)], "the channel count of the network's first level"),
    "patch_size": Option(Count | Size, "the side of a training patch, or [slices,]rows,columns"),
    "tile_size": Option(Annotated[int, Meta(ge=64)], "the side of the largest sliding window"),
    "batch_size": Option(Count, "the number of patches per step and process"),
    "learning_rate": Option(Positive, "the peak learning rate"),
    "foreground_share": Option(Annotated[float, Meta(gt=0, le=1)], "the fraction of patches that lie on a label"),
    "dice_weight": Option(Annotated[float, Meta(ge=0, lt=1e12)], "the weight of the Dice loss beside cross-entropy"),
    "deep_supervision": Option(bool, "whether the network's coarser outputs are trained too, where it has them"),
}
OPTIONS = PLAN_OPTIONS | {
    "max_minutes": Option(Positive, "the minutes for one training (default: 15; 30 on a GPU; 3 in the demo)", "N"),
    "max_epochs": Option(Count, "the number of epochs of 50 steps; alone, it makes a run reproducible", "N"),
    "architecture": Option(str, "the network (default: csa_dpunet for volumes, claw_unet for photos)", "NAME"),
    "fold": Option(Index, "the fold of a cross-validation to train, from 0, into MODEL/fold_K", "K"),
    "folds": Option(Annotated[int, Meta(ge=2)], "the number of folds (default: 5)", "N"),
    "seed": Option(Index, "the seed of the initial weights and of the patches", "N"),
    "pretrained": Option(bool, "whether ImageNet weights are downloaded for Claw UNet's encoder"),
    "init_from": Option(Path, "a model to fine-tune", "MODEL"),
    "device": Option(Annotated[str, Meta(pattern=r"^(cpu|cuda(:\d+)?)$")], "cpu, cuda or cuda:N (default: any GPU)"),
    "precision": Option(Literal["auto", "fp32", "bf16"], "auto (16 bits where the hardware has them), fp32 or bf16"),
    "formats": Option(str, "any of nifti,seg,rtstruct,probabilities (default: the mask alone)"),
    "region": Option(Path, "masks, named after the cases, outside which nothing is measured", "MASKS"),
    "pixel_size": Option(Positive, "the photos' millimetres per pixel, with a decimal point", "MM"),
    "wide": Option(Positive, "the width from which a vessel counts as wide (default: 10 pixels, or 0.1 mm)", "WIDTH"),
    "scale": Option(Positive, "the factor that resizes photos to the magnification of the training photos", "FACTOR"),
    "trial": Option(bool, "whether a model that has seen only the built-in samples runs on other scans"),
    "split": Option(Literal["test", "val", "all"], "test, val or all (default: the test cases, if any are marked)"),
    "modality": CONVERT_OPTIONS["modality"],
    "pseudonymise": CONVERT_OPTIONS["pseudonymise"],
}


def parse_option(name: str, value: Any) -> Any:
    """``value`` as the type of the option ``name``. MONAI passes ``--trial false`` on as text, which is truthy."""
    return OPTIONS[name].convert(name, value)


def parse_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The ``PLAN_OPTIONS`` among ``overrides`` that are set, under the names and in the form of a plan's settings."""
    settings = {name: parse_option(name, overrides[name]) for name in PLAN_OPTIONS if overrides.get(name) is not None}
    if "hu_range" in settings:
        low, high = settings["window"] = settings.pop("hu_range")
        if low >= high:
            raise InputError(f"--hu_range is the lowest and the highest HU, such as -160,240, not {low:g},{high:g}.")
    return settings


def parse_convert_options(value: Options | dict[str, Any] | None) -> Options:
    """``--convert_options``, which on the command line is a dictionary such as ``"{'label_suffix': '_a'}"``."""
    try:
        return value if isinstance(value, Options) else Options(**value or {})
    except TypeError:
        raise InputError(f"--convert_options is a dictionary with keys from {', '.join(CONVERT_OPTIONS)}.") from None
