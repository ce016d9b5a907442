"""The workflow of ``dualclaw compare``."""

import gc
import logging
from pathlib import Path

from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.errors import InputError
from data_prep.options import Options
from pipeline.compare.experiment import Experiment
from pipeline.compare.report import write_report
from pipeline.compare.runs import ExperimentRunner

logger = logging.getLogger(__name__)


def compare_networks(source: Path, experiment: Experiment, options: Options) -> list[str]:
    """Execute the unfinished runs and write the report. Returns an error message for each skipped network."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Name a prepared data set, a directory of scans or a cases.csv.")
    experiment.migrate_key()
    pseudonyms = Pseudonyms(experiment.out) if options.pseudonymise else None
    with experiment.acquire_directory(pseudonyms):
        runner, results = ExperimentRunner.from_source(experiment, source, options), []
        failures: dict[str, str] = {}
        for number, run in enumerate(experiment.runs, 1):
            if run.network in failures:
                continue
            status = " is already complete" if experiment.get_result_path(run).exists() else ""
            logger.info(f"\nRun {number} of {len(experiment.runs)}: {run}{status}")
            try:
                results.append(runner.execute_run(run))
            except InputError as error:  # One network that diverges must not abort the others.
                failures[run.network] = f"{run.network} is skipped, since a run failed ({run}): {error}"
                logger.info(failures[run.network])
            gc.collect()  # Engines and their handlers form reference cycles, which retain the network and optimiser.
        if not (results := [result for result in results if result.network not in failures]):
            raise InputError("No network could be trained. The causes are above.")
        tables = write_report(runner, results, list(failures.values()))
        logger.info(f"\n{tables}\nReport: {experiment.out / 'report.html'}")
    return list(failures.values())
