"""A view of the cases of a run as one store, for the code of `predict` and `evaluate`."""

from collections.abc import Container, Iterable

from pipeline.core.volume import SourceMetadata
from pipeline.data.case_index import CaseIndex
from pipeline.io.paths import StorePath
from pipeline.io.segmentations.rules import StatusesByName
from pipeline.io.store.store import Store
from pipeline.io.store.volume import StoredVolume


class IndexedStore(Store):
    """Reads each group of a case from the store in which `case_index` finds it.

    Args:
        case_index: The cases of the run.
        path: The path that records and messages name.
    """

    def __init__(self, case_index: CaseIndex, path: StorePath) -> None:
        self._case_index, self.path, self.cases = case_index, path, case_index.case_names
        self.label_names, self.modalities = case_index.label_names, {}
        self.structure_tables = case_index.structure_tables

    def list_groups(self, case: str) -> list[str]:
        return sorted(self._case_index.list_groups(case))

    def get_volume(self, case: str, group: str) -> StoredVolume:
        return self._case_index.open_volume(case, group)

    def get_metadata(self, case: str, group: str) -> SourceMetadata:
        return self._case_index.find_store(case, group).get_metadata(case, group)

    def list_missing_structures(
        self, case: str, group: str, names: Iterable[str] | None = None
    ) -> StatusesByName:
        return self._case_index.find_store(case, group).list_missing_structures(case, group, names)

    def prefetch_metadata(self, cases: Iterable[str], groups: Container[str] | None = None) -> None:
        """Do nothing, because the case index has opened the volumes."""

    def check_up_to_date(self, case_group_pairs: Iterable[tuple[str, str]]) -> None:
        """Do nothing. A run is scored on the volumes that it opened, even if a source changed."""
