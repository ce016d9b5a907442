"""The network as training runs it: its initial weights, its precision, its loss and its replicas in other processes."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from monai.inferers import Inferer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from networks.blocks.dimensions import convert_to_channels_last, to_channels_last
from pipeline.model import Model
from pipeline.model.cascade import Cascade, create_network
from pipeline.model.plan import Plan
from pipeline.runtime.options import parse_option

logger = logging.getLogger(__name__)

_FOREGROUND_LOGIT = -4.0


def build_network(plan: Plan, *, seed: int, pretrained: Any = False, init_from: Path | str | None = None) -> nn.Module:
    """The plan's network, with weights from the seed, from ImageNet or from another model."""
    torch.manual_seed(parse_option("seed", seed))
    network = create_network(plan)
    if isinstance(network, Cascade):
        _start_as_background(network)
    if parse_option("pretrained", pretrained):
        from networks.pretrained import load_imagenet

        load_imagenet(network)
    if init_from is not None:
        weights, initial_weights = (
            Model.load(Model.load(init_from).members[0]).load_network().state_dict(),
            network.state_dict(),
        )
        matching_weights = {key: value for key, value in weights.items() if value.shape == initial_weights[key].shape}
        network.load_state_dict(initial_weights | matching_weights)
        new_head = "" if len(matching_weights) == len(initial_weights) else ", with a new last layer for these labels"
        logger.info(f"Fine-tuning the {plan.stage.architecture} in {init_from}{new_head}.")
    return network


@torch.no_grad()
def _start_as_background(cascade: Any) -> None:
    """Nearly all of a whole scan is background. Without this, the first hundreds of steps learn only that."""
    for stage in cascade.stages:
        for head in stage.get_heads():
            head.bias.fill_(_FOREGROUND_LOGIT)
            if stage.out_channels > 1:
                head.bias[0] = 0
    for head in cascade.stages[-1].get_heads()[:1]:  # The first stage's logits are added to these.
        head.bias.zero_()


def move_to_device(network: nn.Module, device: torch.device | str) -> nn.Module:
    """Move the network to its device, and under ``torchrun`` synchronise it with its replicas."""
    convert_to_channels_last(network.to(device))
    if dist.is_initialized():
        return DistributedDataParallel(network, find_unused_parameters=isinstance(network, Cascade))
    return network


class MixedPrecisionInferer(Inferer):
    """Runs the network channels-last in ``dtype``, for its logits at each size. MONAI's ``amp`` serves only GPUs."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(
        self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> list[torch.Tensor]:
        with torch.autocast(inputs.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = network(to_channels_last(inputs))
        return [level.float() for level in (logits if isinstance(logits, list) else [logits])]


class PyramidLoss(nn.Module):
    """Deep supervision: ``loss`` at each size that the network gives, each weighted half as much as the one before.

    MONAI's ``DeepSupervisionLoss`` shrinks labels by subsampling, which drops thin vessels. This averages them.
    """

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, logits: list[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
        weights = 0.5 ** torch.arange(len(logits), device=label.device)
        losses = [self.loss(level, nn.functional.interpolate(label, level.shape[2:], mode="area")) for level in logits]
        return torch.stack(losses) @ weights / weights.sum()
