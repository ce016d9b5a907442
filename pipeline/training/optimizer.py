"""AdamW, with Muon's orthogonalised steps for the convolutions inside the network."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

# The quintic Newton-Schulz iteration of Jordan et al., "Muon: An optimizer for hidden layers in neural networks".
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_MIN_CHANNELS = 8
# Filters that are made orthogonal to each other. All of a wide layer's at once would cost more than its gradients.
_GROUP_SIZE = 64


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """A batch of matrices with all singular values brought near 1.

    It iterates on the small Gram matrix, so the long side of a convolution's weights is passed only twice.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    gram, factors = matrices @ matrices.mT, list[Tensor]()
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    gram = gram / squared_norm
    for _ in range(_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return (reduce(torch.matmul, reversed(factors)) * squared_norm.rsqrt()) @ matrices


class Muon(torch.optim.AdamW):
    """Each hidden convolution steps along its momentum with all directions equally long. The rest is AdamW's.

    Steps are scaled to the size of AdamW's, so one learning rate serves both. ``torch.optim.Muon`` takes only 2D
    weights, and computes in bf16, which most CPUs must emulate.
    """

    def __init__(self, params: Iterable[nn.Parameter], weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(params, betas=(0.9, 0.98), weight_decay=weight_decay, fused=True)
        self.momentum = momentum
        self._step_supports_amp_scaling = False  # Lets a GradScaler unscale the gradients and skip infinite ones.

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None and weight.ndim >= 4 and min(weight.shape[:2]) >= _MIN_CHANNELS:
                weights_by_shape[weight.shape].append(weight)
        for shape, weights in weights_by_shape.items():
            nesterov_gradients = []
            for weight in weights:
                if not self.state[weight]:  # AdamW loads no state that lacks a step.
                    self.state[weight] = {"average": torch.zeros_like(weight), "step": torch.zeros(())}
                average = self.state[weight]["average"]
                average.lerp_(weight.grad, 1 - self.momentum)
                nesterov_gradients.append(weight.grad.lerp_(average, self.momentum).movedim(1, -1).flatten(1))
                weight.grad = None  # AdamW skips it.
            rows = max(count for count in range(1, _GROUP_SIZE + 1) if shape[0] % count == 0)
            steps = orthogonalize_matrices(torch.stack(nesterov_gradients).view(-1, rows, shape[1:].numel()))
            size = 0.2 * max(steps.shape[1:]) ** 0.5
            for weight, step in zip(weights, steps.reshape(len(weights), -1), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.movedim(1, -1).sub_(step.reshape(shape[0], *shape[2:], -1), alpha=group["lr"] * size)
        super().step()
