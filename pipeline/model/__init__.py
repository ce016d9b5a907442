"""The model directory: ``model.pt`` and, beside it, ``model.json`` with all that inference needs."""

import hashlib
import io
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from data_prep.errors import InputError
from data_prep.utils.storage import read_json, write_atomically, write_json
from pipeline.model.migrations import FORMAT_VERSION, migrate_description
from pipeline.model.paths import DESCRIPTION, WEIGHTS, get_run_directory, is_trained, list_trained_folds
from pipeline.model.plan import Plan

if TYPE_CHECKING:
    from torch import nn

_SHARED_BY_FOLDS = (
    *("modality", "labels", "label_values", "network"),
    *("axes", "spacing", "window", "flatten_shading", "all_planes", "coarse_stage"),
)


def save_tensors(path: Path, content: Any) -> None:
    import torch

    # Through memory, since torch reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with write_atomically(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def _aggregate_training(folds: list[dict[str, Any]]) -> dict[str, Any]:
    """The folds' total steps and seconds, and their mean validation scores."""
    scores = [fold["validation_dice"] for fold in folds if fold["validation_dice"] is not None]
    label_scores = [fold["label_dice"] or {} for fold in folds]
    labels = dict.fromkeys(label for fold in label_scores for label in fold)
    return {name: sum(fold[name] for fold in folds) for name in ("steps", "seconds")} | {
        "validation_dice": fmean(scores) if scores else None,
        "label_dice": {label: fmean(fold[label] for fold in label_scores if label in fold) for label in labels},
    }


@dataclass(frozen=True, kw_only=True)
class Model:
    """A trained model, or the ensemble of a directory of folds.

    Attributes:
        members: The directories that hold weights.
        threshold: The probability above which a voxel is labelled.
        min_size: Connected components with fewer voxels on the network's grid are removed.
        trained_on: The number of cases, whether they were only the built-in samples, and aggregates for the quality
            checks: the ranges of their statistics and the distribution of their features. Nothing of a single case.
        training: Steps, seconds, validation Dice, and each label's Dice on the validation cases that hold it.
    """

    members: tuple[Path, ...]
    plan: Plan
    threshold: float
    min_size: int
    trained_on: dict[str, Any]
    training: dict[str, Any]

    @classmethod
    def load(cls, directory: Path | str) -> Model:
        directory = Path(directory)
        if is_trained(directory):
            return cls._read_member(directory)
        if folds := [cls._read_member(fold) for fold in list_trained_folds(directory)]:
            return cls._build_ensemble(folds)
        if directory.suffix == ".run" and directory.is_dir():
            raise InputError(f"{directory} holds a training's logs. Its model is {directory.with_suffix('')}.")
        is_unfinished = any(get_run_directory(directory).glob("**/checkpoint.pt"))
        raise InputError(
            f"{directory} holds no trained model ({WEIGHTS} and {DESCRIPTION}). "
            + ("Its training is unfinished: run that command again." if is_unfinished else "")
            + ("" if is_unfinished else f"Train one with: dualclaw train DATASET --model {directory}")
        )

    @classmethod
    def _read_member(cls, directory: Path) -> Model:
        try:
            stored = read_json(directory / DESCRIPTION)
            if (format_version := stored.pop("format_version")) <= FORMAT_VERSION:
                stored = migrate_description(stored, format_version)
                return cls(members=(directory,), plan=Plan.from_settings(stored.pop("plan")), **stored)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{directory / DESCRIPTION} is corrupt or not a dualclaw model: {error}") from None
        raise InputError(f"{directory} was written by a newer dualclaw. Upgrade to open it.")

    @classmethod
    def _build_ensemble(cls, folds: list[Model]) -> Model:
        first = folds[0]
        expected, *others = (fold.plan.to_settings() | {"network": fold.plan.network_arguments} for fold in folds)
        for fold, settings in zip(folds[1:], others, strict=True):
            for name in _SHARED_BY_FOLDS:
                if settings[name] != expected[name]:
                    raise InputError(
                        f"{first.members[0]} and {fold.members[0]} differ in {name}, so they cannot be an ensemble. "
                        "Train all folds with the same data and options, or name one fold as the model."
                    )
        return cls(
            members=tuple(fold.members[0] for fold in folds),
            plan=first.plan,
            threshold=sum(fold.threshold for fold in folds) / len(folds),
            min_size=min(fold.min_size for fold in folds),
            trained_on=first.trained_on,
            training=_aggregate_training([fold.training for fold in folds]),
        )

    def save(self, network: nn.Module) -> None:
        (directory,) = self.members
        (directory / DESCRIPTION).unlink(missing_ok=True)
        save_tensors(
            directory / WEIGHTS, {key: value.cpu().contiguous() for key, value in network.state_dict().items()}
        )
        self.write_description(directory)

    def write_description(self, directory: Path) -> None:
        """Write ``model.json`` in the current format, without the image checksums that formats 1 and 2 held."""
        stored = {name: value for name, value in asdict(self).items() if name != "members"}
        stored["plan"] = self.plan.to_settings()
        stored["trained_on"].pop("checksums", None)
        write_json(directory / DESCRIPTION, {"format_version": FORMAT_VERSION, **stored})

    @property
    def samples_only(self) -> bool:
        return self.trained_on["samples_only"]

    def compute_digest(self) -> str:
        """A hash of the model's files."""
        files = (directory / name for directory in self.members for name in (DESCRIPTION, WEIGHTS))
        digest = hashlib.sha256()
        for file in files:
            digest.update(file.read_bytes())
        return digest.hexdigest()[:16]

    def load_network(self) -> nn.Module:
        """The network with its weights, in eval mode. Only tensors are read: no code in the directory ever runs."""
        import torch

        from pipeline.model.cascade import create_network
        from pipeline.model.ensemble import Ensemble

        networks = []
        for directory in self.members:
            network = create_network(self.plan)
            try:
                network.load_state_dict(torch.load(directory / WEIGHTS, map_location="cpu", weights_only=True))
            except RuntimeError, pickle.UnpicklingError, EOFError, OSError, TypeError:
                raise InputError(
                    f"{directory / WEIGHTS} is corrupt, or is not the weights of the {self.plan.stage.architecture} "
                    f"that {DESCRIPTION} describes."
                ) from None
            networks.append(network)
        return (networks[0] if len(networks) == 1 else Ensemble(networks)).eval()
