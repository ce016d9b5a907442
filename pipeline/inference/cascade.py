"""Coarse-to-fine inference: one network proposes regions in the whole scan, and another segments only those."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from networks.allocator import release_freed_memory
from pipeline.geometry.grid import resize_volume, zoom_volume
from pipeline.geometry.regions import compute_regions
from pipeline.inference.inferer import SlabInferer

# Low, for recall: the last stage can reject a false proposal, but never sees what was not proposed.
PROPOSAL_THRESHOLD = 0.1


def threshold_proposals(probabilities: torch.Tensor) -> np.ndarray:
    return (probabilities.sum(0) > PROPOSAL_THRESHOLD).numpy()


class RegionProposer(SlabInferer):
    """The first stage. Its probabilities lie on a grid that is ``zoom`` times the image's along each axis."""

    def __init__(self, *, zoom: Sequence[float], **settings: Any) -> None:
        super().__init__(context=0, **settings)
        self.zoom = zoom

    def predict_image(self, image: torch.Tensor, network: Callable[..., Any]) -> torch.Tensor:
        return super().predict_image(zoom_volume(image, self.zoom), network)


class CascadeInferer(SlabInferer):
    """Runs the last stage in every proposed region. The probabilities are 0 elsewhere.

    Args:
        proposal_settings: The arguments of ``RegionProposer``. With None, this is a ``SlabInferer``.
        settings: The arguments of ``SlabInferer``, for the last stage.
    """

    def __init__(self, *, proposal_settings: dict[str, Any] | None, **settings: Any) -> None:
        super().__init__(**settings)
        self.proposer = RegionProposer(**proposal_settings, device=self.device) if proposal_settings else None

    def predict_image(self, image: torch.Tensor, network: Callable[..., Any]) -> torch.Tensor:
        if self.proposer is None:
            return super().predict_image(image, network)
        release_freed_memory()  # Regions differ in size from scan to scan, which fragments the heap.
        image, shape = image.cpu(), image.shape[1:]
        coarse = self.proposer.predict_image(image, network)
        probabilities = torch.zeros((len(coarse), *shape), dtype=torch.float16)
        min_size = [4 * self.context + 1, *self.patch_size][-3:]
        for box in compute_regions(threshold_proposals(coarse), shape, min_size):
            region = torch.cat([image[:, *box], resize_volume(coarse, shape, box).to(image.dtype)])
            probabilities[:, *box] = super().predict_image(region, network)
        return probabilities
