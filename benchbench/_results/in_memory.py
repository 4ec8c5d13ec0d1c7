"""Stand-ins for a run folder and its row stores, which keep a run in memory for `out=False`."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import pyarrow as pa

from benchbench._results.folder import AnyResult, RunFolder, RunRecord
from benchbench._results.rows import RowFile, RowsHeader, RowStore, join_rows


class MemoryFolder(RunFolder):
    """A stand-in folder for one model's rows, which starts empty and touches no file."""

    def __init__(self, record: RunRecord) -> None:
        super().__init__(Path("memory", record.folder_name), record)
        self._rows: dict[str, RowFile] = {}

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def check_other_files(self, has_plot: Mapping[str, bool]) -> None:
        return None

    def full_rows(self, benchmark: str, *, of_any_conditions: bool) -> int:
        return 0

    def check_owner(self, *, overwrite: bool) -> None:
        return None

    def claim(self, benchmarks: Iterable[str], *, overwrite: bool) -> None:
        return None

    def row_store(self, benchmark: str, header: RowsHeader) -> RowStore:
        return _MemoryStore(self._rows, benchmark, header)

    def benchmark_names(self) -> list[str]:
        return list(self._rows)

    def finished(self, benchmark: str) -> RowFile | None:
        return self._rows.get(benchmark)

    def save(self, result: AnyResult, finished: str) -> AnyResult:
        return result._holding(self._rows)


class _MemoryStore(RowStore):
    """A store that keeps its rows in `finished`, where a later stage of the gate finds them."""

    def __init__(self, finished: dict[str, RowFile], benchmark: str, header: RowsHeader) -> None:
        super().__init__(Path(), benchmark, header)
        self._finished, self._benchmark = finished, benchmark
        self._added: list[pa.Table] = []

    def cached_files(self) -> list[str]:
        return []

    def load(self, cached: Iterable[str]) -> pa.Table:
        earlier = self._finished.get(self._benchmark)
        return join_rows([earlier.table] if earlier else [])

    def add(self, table: pa.Table) -> None:
        self._added.append(table)

    def read_added(self) -> pa.Table:
        return join_rows(self._added)

    def commit(self, header: RowsHeader, rows: pa.Table, set_aside: pa.Table) -> None:
        self._finished[self._benchmark] = RowFile(header, rows)
