"""The fingerprints of a run's cases, each computed once."""

from dataclasses import asdict, fields

from data_prep.dataset import PreparedCase
from data_prep.errors import InputError
from data_prep.utils.storage import read_json, write_json
from pipeline.planning.fingerprint import CaseFingerprint, compute_fingerprint
from pipeline.runtime.devices import run_main_process_first
from pipeline.training.cache import compute_cache_key, map_cases
from pipeline.training.run import TrainingRun

_FIELD_NAMES = [item.name for item in fields(CaseFingerprint)]


def compute_fingerprints(run: TrainingRun, axes: str) -> list[CaseFingerprint]:
    """The fingerprints of all training and validation cases. They are the same for every fold, and so is the plan."""
    label_count = len(run.dataset.label_names)

    def load_fingerprint(case: PreparedCase) -> CaseFingerprint:
        data = run.describe_case(case)
        path = run.cache / f"{compute_cache_key(data, (axes, label_count, _FIELD_NAMES))}.json"
        if not path.exists():
            try:
                write_json(path, asdict(compute_fingerprint(data, axes, label_count)))
            except InputError as error:
                raise InputError(f"{case.name}: {error}") from None
        return CaseFingerprint(**read_json(path))

    with run_main_process_first():
        return map_cases(load_fingerprint, run.cases, "Fingerprinting")
