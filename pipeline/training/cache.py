"""Each case preprocessed once, into files that are mapped into memory when they are needed."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from monai.data import Dataset
from tqdm import tqdm

from data_prep.utils.console import is_main_process
from data_prep.utils.storage import write_atomically
from pipeline.runtime.devices import run_main_process_first
from pipeline.training.postprocessing_search import measure_smallest_lesion

_VERSION = 2
_POINTS_PER_LABEL = 2000


def compute_cache_key(item: dict[str, Any], transform_description: Any) -> str:
    """Changes with the case's files and with the way they are processed."""
    return f"{_compute_case_key(item)}-{compute_digest((_VERSION, transform_description))}"


def compute_digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def map_cases[T, R](process: Callable[[T], R], cases: Sequence[T], description: str) -> list[R]:
    """Process two cases at a time, since decoding one uses a single core. Shows the progress."""
    pool = ThreadPoolExecutor(2)
    try:
        results = pool.map(process, cases)
        return list(tqdm(results, description, len(cases), unit="case", delay=2, disable=not is_main_process()))
    finally:
        pool.shutdown(cancel_futures=True)


def prune_cache(cache_directory: Path, items: Sequence[dict[str, Any]]) -> None:
    """Delete the files of every case but ``items``: withdrawn cases, and earlier versions of edited ones."""
    case_keys = set(map(_compute_case_key, items))
    for path in cache_directory.glob("[!.]*"):
        if path.name.partition("-")[0] not in case_keys:
            path.unlink(missing_ok=True)


def _compute_case_key(item: dict[str, Any]) -> str:
    files = [(str(Path(item[key]).resolve()), Path(item[key]).stat()) for key in ("image", "label")]
    versions = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files]
    return compute_digest((versions, item["modality"]))


def _read_layout(path: Path) -> dict[str, Any]:
    """The arguments of ``np.memmap`` for a ``.npy`` file. Parsing its header takes longer than cropping a patch."""
    array = np.load(path, mmap_mode="r")
    order = "C" if array.flags.c_contiguous else "F"
    return {"filename": str(path), "dtype": array.dtype, "offset": array.offset, "shape": array.shape, "order": order}


class MappedDataset(Dataset):
    """Like MONAI's ``PersistentDataset``, but a patch reads only its own bytes, and changed files are noticed.

    An item has ``image`` (channels, slices, rows, columns), ``label`` (1, ...) and ``points``: rows of label, slice,
    row and column that lie on the foreground.

    Args:
        transform_description: All settings of ``transform``, since the cache depends on them.
    """

    def __init__(
        self, data: Sequence[dict[str, Any]], transform: Callable[..., Any], cache_dir: Path, transform_description: Any
    ) -> None:
        super().__init__(data, transform)
        self.cache_dir, self.transform_description = cache_dir, transform_description
        self.stems = [Path(cache_dir) / compute_cache_key(item, transform_description) for item in data]
        self._layouts: list[dict[str, dict[str, Any]]] = []

    @classmethod
    def build_cache(
        cls, data: Sequence[dict[str, Any]], transform: Callable[..., Any], cache_dir: Path, transform_description: Any
    ) -> Self:
        """Preprocess the cases that ``cache_dir`` lacks, and return the data set of all."""
        dataset, indices = cls(data, transform, cache_dir, transform_description), range(len(data))
        with run_main_process_first():
            missing = [index for index in indices if not dataset._get_path(index, "points").exists()]
            map_cases(lambda index: dataset._store_case(index, transform(data[index])), missing, "Preprocessing")
        keys = ("image", "label", "points")
        dataset._layouts = [{key: _read_layout(dataset._get_path(index, key)) for key in keys} for index in indices]
        return dataset

    def map_arrays(self, index: int) -> dict[str, np.ndarray]:
        # Mapped anew each time: open maps would use up file handles, and count as this process's memory.
        return {key: np.memmap(mode="c", **layout) for key, layout in self._layouts[index].items()}

    def load_min_lesion_sizes(self) -> list[int]:
        """The voxels in each case's smallest lesion."""
        return [int(np.load(self._get_path(index, "smallest"))) for index in range(len(self))]

    def _transform(self, index: int) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(array) for key, array in self.map_arrays(index).items()}

    def _get_path(self, index: int, key: str) -> Path:
        return self.stems[index].with_suffix(f".{key}.npy")

    def _store_case(self, index: int, case: dict[str, Any]) -> None:
        label = case["label"].numpy()
        points = [np.empty((0, 4), np.int32)]
        for value in range(1, int(label.max()) + 1):
            indices = np.flatnonzero(label == value)
            indices = np.random.default_rng(0).choice(indices, min(len(indices), _POINTS_PER_LABEL), replace=False)
            points.append(np.stack([np.full_like(indices, value), *np.unravel_index(indices, label.shape[1:])], axis=1))
        arrays = {
            "image": case["image"].as_subclass(torch.Tensor).half().numpy(),
            "label": label,
            "smallest": measure_smallest_lesion(label[0]),
            "points": np.concatenate(points),
        }
        for key, array in arrays.items():  # The points are written last, and mark the case as complete.
            with write_atomically(self._get_path(index, key)) as partial:
                np.save(partial, array)
