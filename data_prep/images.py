"""Reading of a single image, in any supported format, into a Scan."""

from pathlib import Path

from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.readers import read_file
from data_prep.scan import Scan
from data_prep.utils.filenames import format_list, is_raster_image, is_volume


def read_scan(path: Path, modality: str | None = None) -> Scan:
    """Read one file, or a directory or zip with exactly one series. ``modality`` is for files that record none."""
    path = Path(path)
    if path.is_file() and (is_volume(path) or is_raster_image(path)):
        return read_file(path, modality)
    from data_prep.discovery.sources import find_cases

    discovery = find_cases(path, Options(modality=None if modality == "slices" else modality), labelled=False)
    if discovery.refused:
        raise InputError(discovery.refused[0].reason)
    if len(discovery.cases) > 1:
        names = format_list([case.name for case in discovery.cases])
        raise InputError(f"{path} holds {len(discovery.cases)} scans ({names}), but one is needed. Name one of them.")
    return discovery.cases[0].read()
