"""Segmenting from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.io.limits import check_spacing
from data_prep.scan import Scan
from pipeline import bundle
from pipeline.inference.predictor import Predictor
from pipeline.model import Model
from pipeline.runtime.process import unwrap_user_errors
from pipeline.transforms.postprocessing import to_mask
from pipeline.workflows import open_workflow


class Segmenter:
    """A loaded model, built from its bundle's ``inference.json``.

    Args:
        model: A model directory, or a directory of folds.
        settings: Options of that config, such as ``device``, ``precision``, ``scale`` or ``trial``.

    Example:
        >>> segment = Segmenter("model")  # doctest: +SKIP
        >>> mask = segment("patient/ct")  # doctest: +SKIP
    """

    def __init__(self, model: Path | str, **settings: Any) -> None:
        self.plan = Model.load(model).plan
        with unwrap_user_errors():
            name = bundle.select_bundle(self.plan.task)
            workflow = open_workflow(name, ["inference.json"], model_dir=Path(model), **settings)
            self.predictor: Predictor = workflow.parser.get_parsed_content("predictor")
        self._modality = settings.get("modality")

    def __call__(
        self,
        source: Path | str | Scan | np.ndarray,
        *,
        affine: np.ndarray | None = None,
        spacing: Sequence[float] | None = None,
    ) -> np.ndarray:
        """The mask of a file, a DICOM directory or an array, on the same grid, with the label values trained on.

        A photo is ``[row, column]`` or ``[row, column, rgb]``. A volume is indexed as in NIfTI, and an array of one
        needs its RAS+ ``affine``, or the ``spacing`` in mm of axial slices laid out ``[column, row, slice]``.
        """
        image = (
            source if isinstance(source, Path | str | Scan) else self._create_scan(np.asarray(source), affine, spacing)
        )
        with unwrap_user_errors():
            mask = to_mask(self.predictor({"image": image, "modality": self._modality})["pred"])
        values = [0, *self.plan.label_values]
        return mask if values == list(range(len(values))) else np.array(values, np.uint8)[mask]

    def _create_scan(self, array: np.ndarray, affine: np.ndarray | None, spacing: Sequence[float] | None) -> Scan:
        modality: Any = self.plan.modality
        if modality == "photo":
            if array.ndim == 2:
                array = np.stack([array] * 3, axis=-1)
            if array.shape[2:] not in ((3,), (4,)) or not array.size:
                raise InputError(f"A photo is (rows, columns) or (rows, columns, 3), but this is {array.shape}.")
            return Scan(array=array[..., :3], affine=np.eye(4), modality=modality)
        if array.ndim != 3 or not array.size:
            raise InputError(f"A volume has three axes, but this array is {array.shape}.")
        if affine is None:
            if modality != "slices" and (spacing is None or len(spacing) != 3 or min(spacing) <= 0):
                raise InputError("A volume needs its geometry: affine=, or spacing=(column, row, slice) in mm.")
            affine = np.diag([*np.multiply((1, 1, 1) if spacing is None else spacing, [-1, -1, 1]), 1])
        scan = Scan(array=array, affine=np.asarray(affine, float), modality=modality)
        if scan.spacing:
            check_spacing(array.shape, scan.spacing, "The array")
        return scan
