"""The bundles' workflows from Python: each function picks a config and runs it. Options are the config's ids."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.utils.console import log_to_console
from pipeline import bundle
from pipeline.model import Model
from pipeline.model.paths import get_fold_directory
from pipeline.model.plan import get_task
from pipeline.runtime.options import parse_option
from pipeline.runtime.process import unwrap_user_errors

if TYPE_CHECKING:
    from monai.bundle import ConfigWorkflow

    from data_prep.case import DiscoveryResult

NO_OPTIONS = Options()


@log_to_console()
def train(
    dataset: Path | str,
    model: Path | str,
    *,
    options: Options = NO_OPTIONS,
    protocol: str | None = None,
    **settings: Any,
) -> Path:
    """Train, or resume training, with the bundle that suits the data. Returns the directory of the new model.

    Args:
        options: How a raw data set is converted.
        protocol: The name of an overlay in the bundle's configs, such as ``paper``.
    """
    settings.setdefault("started", time.monotonic())
    configs = ["train.json", *([f"{protocol}.json"] if protocol else [])]
    task, discovery = _infer_task(Path(dataset), options)
    settings |= {"dataset_dir": Path(dataset), "model_dir": Path(model), "convert_options": options}
    _run_workflow(bundle.select_bundle(task), configs, discovery=discovery, **settings)
    return get_fold_directory(Path(model), settings.get("fold"))


def segment(
    scans: Path | str, model: Path | str, out: Path | str, *, options: Options = NO_OPTIONS, **settings: Any
) -> None:
    """Write masks, measurements and a report for all scans under ``scans``."""
    _run_inference("inference.json", scans, model, out, settings | {"convert_options": options})


def evaluate(
    dataset: Path | str, model: Path | str, out: Path | str, *, options: Options = NO_OPTIONS, **settings: Any
) -> None:
    """Segment and score the cases that the model has not seen."""
    _run_inference("evaluate.json", dataset, model, out, settings | {"convert_options": options})


def open_workflow(name: str, configs: list[str], **settings: Any) -> ConfigWorkflow:
    """A bundle's config with these settings, initialised. Those that are None keep their defaults."""
    with _disable_gc():
        from monai.bundle import ConfigWorkflow

    logging.getLogger("monai.bundle.workflows").setLevel(logging.ERROR)
    workflow = ConfigWorkflow(
        config_file=[str(bundle.get_bundle_root(name) / "configs" / config) for config in configs],
        logging_file=False,
        workflow_type="train" if configs[0] == "train.json" else "infer",
        **{option: value for option, value in settings.items() if value is not None},
    )
    workflow.initialize()
    return workflow


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Importing torch and MONAI makes millions of objects that all stay. Collecting them takes seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run_inference(
    config: str, source: Path | str, model: Path | str, out: Path | str, settings: dict[str, Any]
) -> None:
    from pipeline.outputs.directory import parse_formats

    name = bundle.select_bundle(Model.load(model).plan.task)
    options = settings["convert_options"]
    pseudonymise = options.pseudonymise or parse_option("pseudonymise", settings.get("pseudonymise"))
    parse_formats(settings.get("formats") or (), pseudonymise=bool(pseudonymise))
    if not Path(source).exists():  # The workflow would say so too, but only after seconds of importing.
        displayed_source = "The source" if pseudonymise else source
        raise InputError(f"{displayed_source} does not exist. Check the path.")
    _run_workflow(name, [config], dataset_dir=Path(source), model_dir=Path(model), output_dir=Path(out), **settings)


@log_to_console()
def _run_workflow(name: str, configs: list[str], **settings: Any) -> None:
    with unwrap_user_errors():
        workflow = open_workflow(name, configs, **settings)
        try:
            bundle.tune_allocator()
            workflow.run()
        finally:
            workflow.finalize()


def _infer_task(dataset: Path, options: Options) -> tuple[str, DiscoveryResult | None]:
    """The task that suits ``dataset``, and for a raw one its cases, so that conversion need not find them again."""
    from data_prep.dataset import is_dataset, load_dataset
    from data_prep.discovery.sources import find_cases

    if is_dataset(dataset):
        return get_task(load_dataset(dataset).modality), None
    discovery = find_cases(dataset, options, labelled=True)
    tasks = {get_task(case.modality or "") for case in discovery.cases}
    return "vessels" if tasks == {"vessels"} else "lesions", discovery
