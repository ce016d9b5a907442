"""What the configs need around MONAI's bundle runner: their directory, validated options, and concise errors."""

import difflib
import inspect
import json
import pkgutil
import re
import sys
import time
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Any

import bundles
from data_prep.errors import InputError
from data_prep.utils.console import log_to_console
from pipeline.runtime.process import freeze_gc, print_error

_command_context = ExitStack()  # Open until the process ends.


def get_bundle_root(name: str) -> Path:
    """The installed bundle's directory, whatever the working directory."""
    return Path(bundles.__file__).parent / name


def get_config_root() -> Path:
    """The directory of the bundle whose config is running, or as in MONAI the working directory."""
    workflow = _find_calling_workflow()
    return workflow.config_root_path.parent if workflow else Path()


def _find_calling_workflow() -> Any:
    """MONAI hands an expression neither the options nor the config's path, so they are taken from the caller."""
    from monai.bundle import ConfigWorkflow

    callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
    return next((caller for caller in callers if isinstance(caller, ConfigWorkflow)), None)


def select_bundle(task: str) -> str:
    return {"vessels": "claw_unet", "lesions": "csa_dpunet"}[task]


def _is_monai_command() -> bool:
    return getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__"


def get_command_start() -> float:
    """When the command began, on ``time.monotonic``. Until a config is read, it has only been importing on one core."""
    return time.monotonic() - (time.process_time() if _is_monai_command() else 0)


def start(config_name: str) -> None:
    """A config's ``initialize``: reject options that nothing reads, and undo MONAI's parsing of paths as Python."""
    from monai.bundle import ConfigParser

    if (workflow := _find_calling_workflow()) is None:
        return
    parser = workflow.parser
    if _is_monai_command():
        sys.excepthook = print_error
        _command_context.enter_context(log_to_console())
        tune_allocator()
        freeze_gc()  # What was imported stays.
        parser.ref_resolver.resolved_content.update(_parse_path_arguments(sys.argv))
    _validate_import_paths(parser.config)
    shipped = ConfigParser.load_config_file(get_bundle_root("csa_dpunet") / "configs" / config_name)
    _reject_unread_options(parser.config, shipped)


def get_handler[T](handler: T) -> T:
    """Lets ``train::handlers`` refer to a handler by its id. MONAI's property check fails on a bare ``@id`` there."""
    return handler


def tune_allocator() -> None:
    from networks.allocator import keep_freed_memory  # Imports torch.

    keep_freed_memory()


def _validate_import_paths(config: dict[str, Any]) -> None:
    """Reject a config from an earlier release, which names modules or classes that have moved."""
    for module in re.findall(r"'\$(?:import|from) (pipeline\.[\w.]+)", str(config.get("imports"))):
        try:
            pkgutil.resolve_name(module)
        except ImportError, AttributeError:
            raise InputError(
                f"This config imports {module}, which this release of dualclaw does not have. Export a bundle again "
                "with `dualclaw export --model BUNDLE/models --to bundle --out NEW`, or copy the config again."
            ) from None


def _parse_path_arguments(arguments: list[str]) -> dict[str, Path]:
    """The path options as typed. MONAI reads ``1001`` as a number, ``a,b`` as a tuple and ``a#2`` as ``a``."""
    pairs = re.findall(r"\0--(\w+_dir|init_from|region)[=\0]([^\0]+)", "\0".join(arguments))
    return {option: Path(argument) for option, argument in pairs if not argument.startswith(("$", "--"))}


def _reject_unread_options(config: dict[str, Any], shipped: dict[str, Any]) -> None:
    references, shipped_references = (set(re.findall(r"[@%](\w+)", _dump_json(item))) for item in (config, shipped))
    for option in sorted(config.keys() - references - {"_meta_", "save_execute_config"}):
        if isinstance(config[option], dict):  # A component that an overlay or MONAI's tracking added.
            continue
        if option not in shipped:
            nearest = difflib.get_close_matches(option, shipped, n=1, cutoff=0)[0]
            raise InputError(f"There is no option --{option}. Did you mean --{nearest}?")
        is_switch = option in shipped_references and shipped[option] in (None, False)
        if is_switch and config[option] != shipped[option]:
            raise InputError(f"This config does not read --{option}. Copy it again from this release's bundle.")


def _dump_json(config: dict[str, Any]) -> str:
    """The config without the Python objects that a caller has passed, which hold no references."""
    return json.dumps(config, default=lambda _: None)


def describe_transform(transform: Any) -> Any:
    """A transform's classes and settings as plain data, from which a cache can tell that they changed."""
    if isinstance(transform, list | tuple):
        return [describe_transform(item) for item in transform]
    if hasattr(transform, "__dict__") and not isinstance(transform, type | Enum):
        return type(transform).__qualname__, {
            name: describe_transform(value) for name, value in vars(transform).items() if name != "R"
        }
    return repr(transform)
