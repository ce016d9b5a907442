"""The networks of several folds as one."""

from collections.abc import Sequence

import torch
from torch import nn


class Ensemble(nn.Module):
    """Returns the logits of its members' mean probabilities, so that it stands in for any one of them."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        logits = torch.stack([member(image).float() for member in self.members])
        if logits.shape[2] > 1:
            return logits.log_softmax(2).logsumexp(0)
        # As a softmax of two, because ONNX takes the log of a rounded sigmoid for logsigmoid.
        both = torch.cat([logits, torch.zeros_like(logits)], dim=2).log_softmax(2).logsumexp(0)
        return both[:, :1] - both[:, 1:]
