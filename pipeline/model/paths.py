"""Where a model's files, its folds and its run directory lie."""

from pathlib import Path

WEIGHTS, DESCRIPTION = "model.pt", "model.json"
_FOLD_PREFIX = "fold_"


def is_trained(directory: Path) -> bool:
    """Whether ``directory`` holds a complete model. The description is written last."""
    return (directory / DESCRIPTION).is_file() and (directory / WEIGHTS).is_file()


def get_fold_directory(root: Path, fold: int | None) -> Path:
    """The directory of ``fold`` in a model or run directory. Without a fold, ``root`` itself."""
    return root if fold is None else root / f"{_FOLD_PREFIX}{fold}"


def list_fold_directories(root: Path) -> list[Path]:
    return sorted(root.glob(f"{_FOLD_PREFIX}*"))


def list_trained_folds(root: Path) -> list[Path]:
    return list(filter(is_trained, list_fold_directories(root)))


def get_run_directory(root: Path) -> Path:
    """``MODEL.run``, which holds whatever identifies patients, so that the model directory can be shared."""
    root = root.resolve()
    return root.with_name(f"{root.name}.run")


def find_run_directory(member: Path) -> Path:
    """The run directory of one entry of ``Model.members``: ``MODEL.run``, or ``MODEL.run/fold_K`` for a fold."""
    member = member.resolve()
    is_fold = member.name.startswith(_FOLD_PREFIX) and not get_run_directory(member).is_dir()
    return get_run_directory(member.parent) / member.name if is_fold else get_run_directory(member)
