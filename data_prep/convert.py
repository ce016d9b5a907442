"""Conversion of a source into a prepared data set.

Example:
    >>> summary = convert(Path("exports"), Path("dataset"), Options(structures=("GTV",)))
    >>> print(summary)
"""

from pathlib import Path

from data_prep.case import DiscoveryResult
from data_prep.dataset.conversion import Conversion
from data_prep.dataset.pseudonyms import Pseudonyms, redact_errors
from data_prep.dataset.summary import ConversionSummary
from data_prep.dataset.writer import DatasetWriter
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.options import Options


def convert(
    source: Path,
    out: Path,
    options: Options = Options(),  # noqa: B008 (it is frozen)
    *,
    key_path: Path | None = None,
    discovery: DiscoveryResult | None = None,
) -> ConversionSummary:
    """Convert every new or modified case, so that ``out`` mirrors ``source``.

    An unusable case is rejected without stopping the others. Labels that were edited in ``out`` are preserved.

    Args:
        source: A directory tree, a zip archive or a ``cases.csv``.
        out: The directory of the prepared data set.
        options: The discovery and conversion options.
        key_path: The key file for ``options.pseudonymise``. Default: ``OUT.key.json``.
        discovery: The result of ``find_cases(source, options, labelled=True)``, if the caller already has it.

    Raises:
        InputError: If no case is usable, ``out`` contains unrelated files, or it would lose many cases without
            ``options.allow_removal``. The data set is then unchanged.
    """
    source, out = Path(source), Path(out)
    if source.resolve().is_relative_to(out.resolve()):
        raise InputError(f"Writing to {out} could overwrite the source {source}. Set --out to another directory.")
    pseudonyms = Pseudonyms(out, key_path) if options.pseudonymise else None
    writer = DatasetWriter(out, options, pseudonyms.redact_text if pseudonyms else str)
    writer.validate_directory()
    if pseudonyms:
        pseudonyms.add_source(source)
    with redact_errors(pseudonyms):
        return Conversion(source, discovery or find_cases(source, options, labelled=True), writer, pseudonyms).run()
