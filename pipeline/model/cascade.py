"""The networks of a plan's stages as one."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import nn

from networks import get_network
from networks.nets.base import SegmentationNetwork
from pipeline.model.plan import Plan

# The first stage's probabilities are clipped to this distance from 0 and 1, so that the last can overrule them.
_MIN_PROBABILITY = 0.02


class Cascade(nn.Module):
    """Runs the stage that the input is for. They differ in its channels: the last also takes the first's output.

    The last stage's logits are added to the first's. A small patch inside a large lesion then needs no correction.
    """

    def __init__(self, stages: Sequence[SegmentationNetwork]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def forward(self, image: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        coarse, fine = self.stages
        if int(image.shape[1]) == coarse.in_channels:
            return coarse(image)
        logits, prior = fine(image), self._compute_prior_logits(image)
        return [logits[0] + prior, *logits[1:]] if isinstance(logits, list) else logits + prior

    def _compute_prior_logits(self, image: torch.Tensor) -> torch.Tensor:
        """The first stage's logits, from its probabilities in ``image``: those of the central slice, for a slab."""
        coarse, fine = cast(Iterable[SegmentationNetwork], self.stages)
        slice_count = fine.in_channels // (coarse.in_channels + max(1, fine.out_channels - 1))
        labels = image[:, coarse.in_channels * slice_count + slice_count // 2 :: slice_count]
        logits = torch.cat([1 - labels.sum(1, keepdim=True), labels], 1).clamp(min=_MIN_PROBABILITY).log()
        return logits if fine.out_channels > 1 else logits[:, 1:] - logits[:, :1]


def create_network(plan: Plan) -> nn.Module:
    """The plan's network or cascade, with random weights."""
    stages = [get_network(**plan.get_network_arguments(stage)) for stage in plan.stages]
    return Cascade(stages) if plan.coarse_stage else stages[0]
