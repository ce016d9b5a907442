"""The prepared data set of a run, and its training and validation cases."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from data_prep.case import DiscoveryResult
from data_prep.convert import convert
from data_prep.dataset import PreparedCase, PreparedDataset, is_dataset, load_dataset, pseudonyms
from data_prep.dataset.check import check_dataset
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.samples import write_sample

logger = logging.getLogger(__name__)


def prepare_dataset(
    source: Path | None,
    work_directory: Path,
    *,
    sample: str,
    options: Options,
    key_path: Path | None = None,
    discovery: DiscoveryResult | None = None,
) -> PreparedDataset:
    """Open ``source``, converting it into ``work_directory`` unless it is prepared. None is the built-in sample.

    The key of ``--pseudonymise`` goes to ``key_path``, by default beside ``work_directory``. ``discovery`` is the
    result of ``find_cases`` for ``source``, if the caller has it.
    """
    key_path = key_path or pseudonyms.get_key_path(work_directory)
    if source is None:
        logger.info("No --dataset_dir was given: training on the built-in synthetic sample.")
        source, work_directory = (
            write_sample("ct" if sample == "ct" else "vessels", work_directory / "sample"),
            work_directory / "sample.prepared",
        )
    else:
        work_directory = work_directory / "data" / hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]
    legacy_key_path = pseudonyms.get_key_path(work_directory)  # Format 1 stores the key beside the data.
    if legacy_key_path.exists() and not key_path.exists():
        legacy_key_path.move(key_path)
    if options.pseudonymise or not is_dataset(source):
        summary = convert(source, work_directory, options, key_path=key_path, discovery=discovery)
        logger.info(str(summary))
        accepted_count = len(load_dataset(source).rejected_cases) if is_dataset(source) else 0
        if len(summary.refused) > accepted_count or summary.errors:
            raise InputError(
                "Training has not started. Fix the problems above, or to train on the converted cases alone, "
                f"name {work_directory} as the data set."
            )
        source = work_directory
    else:
        options.reject_options(Options.CONVERSION, f"{source} is a prepared data set")
    if problems := check_dataset(source):
        raise InputError("Training has not started. Fix these:" + "".join(f"\n  {problem}" for problem in problems))
    return load_dataset(source)


def split_fold(
    cases: Sequence[PreparedCase], fold: int | None, folds: int
) -> tuple[list[PreparedCase], list[PreparedCase]]:
    """Training and validation cases: the data set's own, or those of one fold over all patients outside the test."""
    candidates = [case for case in cases if case.split != "test"]
    if fold is None:
        held_out = {case.patient for case in candidates if case.split == "val"}
    else:
        patients = sorted(
            {case.patient for case in candidates}, key=lambda name: hashlib.sha256(name.encode()).digest()
        )
        if not fold < folds <= len(patients):
            raise InputError(
                f"There is no fold {fold} of {folds} over {len(patients)} patients. "
                "Folds count from 0, and each needs a patient."
            )
        held_out = set(patients[fold::folds])
    training = [case for case in candidates if case.patient not in held_out]
    if not training:
        raise InputError("No case is left to train on: all are validation or test cases.")
    return training, [case for case in candidates if case.patient in held_out]
