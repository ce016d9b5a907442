"""The cases of a run, preprocessed one ahead of the network. One that cannot be read never stops the others."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch.utils.data import IterableDataset

from data_prep.case import Case
from data_prep.errors import InputError
from data_prep.scan import Scan
from pipeline.runtime.process import find_user_error


class CaseStream(IterableDataset):
    """Yields an item for each case: ``transform({"image": case, "case": case})``, or else ``case`` and ``error``.

    MONAI's ``ThreadDataLoader`` would end silently at the first error.

    Args:
        is_selected: Tests a case's name and decoded scan. For one that fails, the item holds only ``case``.
    """

    def __init__(
        self, data: list[Case], transform: Callable[..., Any], is_selected: Callable[[str, Scan], bool] | None = None
    ) -> None:
        self.data, self.transform, self.is_selected = data, transform, is_selected

    def __iter__(self) -> Iterator[dict[str, Any]]:
        items = map(self._load_case, self.data)
        with ThreadPoolExecutor(1) as reader:
            prefetched = reader.submit(next, items, None)
            while (item := prefetched.result()) is not None:
                prefetched = reader.submit(next, items, None)
                yield item

    def _load_case(self, case: Case) -> dict[str, Any]:
        try:
            item = self.transform({"image": case, "case": case})
        except (RuntimeError, InputError) as error:
            if (user_error := find_user_error(error)) is None:
                raise
            return {"case": case, "error": str(user_error)}
        return item if self.is_selected is None or self.is_selected(case.name, item["scan"]) else {"case": case}
