"""The one path from a source to a mask."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from monai.engines import SupervisedEvaluator

type Item = dict[str, Any]


@dataclass(kw_only=True)
class Predictor:
    """Inference, evaluation, validation and ``Segmenter`` all predict through this class.

    Attributes:
        preprocessing: From the source under ``image`` to the network's grid.
        inferer: Runs ``network`` over a whole image, and returns each label's probabilities.
        postprocessing: From those probabilities, under ``pred``, to a label map.
    """

    preprocessing: Callable[..., Any]
    inferer: Callable[..., Any]
    network: Callable[..., Any]
    postprocessing: Callable[..., Any]

    def __call__(self, item: Item) -> Item:
        return self.predict_preprocessed(self.preprocessing(item))

    def predict_preprocessed(self, item: Mapping[str, Any]) -> Item:
        """For an item that a data set has passed through ``preprocessing`` already."""
        return self.postprocessing({**item, "pred": self.inferer(item["image"], self.network)})

    def run_iteration(self, engine: SupervisedEvaluator, item: Item) -> Item:
        """The ``iteration_update`` of a MONAI evaluator. An item without an image passes through."""
        with engine.mode(engine.network):
            return self.predict_preprocessed(item) if "image" in item else item
