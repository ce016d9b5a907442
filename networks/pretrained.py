"""ImageNet weights for the ResNet-34 encoder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from networks.blocks import ConvNorm
from networks.nets.resnet import ResNet34Encoder

REPOSITORY = "timm/resnet34.a1_in1k"  # Wightman et al., "ResNet strikes back"; Apache-2.0


def load_imagenet(network: nn.Module, weights: Path | str | None = None) -> None:
    """Load ImageNet weights into the encoder of a network that declares ``supports_imagenet_weights``.

    The network needs ``width=64`` and ``shortcut="projection"``. The weights expect RGB with about zero mean and unit
    variance. With another number of input channels, each gets an equal fraction of the three colours' filters.

    Args:
        weights: a copy of the repository's ``model.safetensors``. Without it the file (87 MB) is downloaded from
            huggingface.co once, into that client's cache.
    """
    encoder = getattr(network, "encoder", None)
    if not isinstance(encoder, ResNet34Encoder):
        raise ValueError(f"ImageNet weights are for a ResNet-34 encoder, and {type(network).__name__} has none")
    if (encoder.channels[0], encoder.shortcut) != (64, "projection"):
        raise ValueError(
            "ImageNet weights need width=64 and shortcut='projection', "
            f"got width={encoder.channels[0]} and shortcut={encoder.shortcut!r}"
        )
    if weights is None:
        from huggingface_hub import hf_hub_download

        weights = hf_hub_download(REPOSITORY, "model.safetensors")
    state_dict = load_file(weights)
    channels = encoder.stem.conv.in_channels
    if channels != 3:
        mean_filters = state_dict["conv1.weight"].sum(1, keepdim=True) / channels
        state_dict["conv1.weight"] = mean_filters.repeat(1, channels, 1, 1)
    for unit, conv, norm in _iter_checkpoint_names(encoder):
        for layer, name in ((unit.conv, conv), (unit.norm, norm)):
            layer.load_state_dict({key: state_dict[f"{name}.{key}"] for key in layer.state_dict()})


def _iter_checkpoint_names(encoder: ResNet34Encoder) -> Iterator[tuple[ConvNorm, str, str]]:
    """Each unit, with the names of its convolution and its norm in the published file."""
    yield encoder.stem, "conv1", "bn1"
    for number, stage in enumerate(encoder.stages, 1):
        block: Any
        for index, block in enumerate(stage.children()):
            prefix = f"layer{number}.{index}"
            yield block.first, f"{prefix}.conv1", f"{prefix}.bn1"
            yield block.second, f"{prefix}.conv2", f"{prefix}.bn2"
            if isinstance(block.shortcut, ConvNorm):
                yield block.shortcut, f"{prefix}.downsample.0", f"{prefix}.downsample.1"
