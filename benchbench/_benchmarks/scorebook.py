"""A run folder's result, worked out from nothing but its finished rows."""

from benchbench._benchmarks.outcomes import Outcomes
from benchbench._benchmarks.scoring import score
from benchbench._benchmarks.table import BENCHMARKS, Benchmark
from benchbench._errors import BenchbenchError
from benchbench._results.folder import RunFolder
from benchbench._results.schema import RESULT_FORMAT, BenchmarkResult, Result


class Scorebook:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._scored: dict[str, BenchmarkResult | None] = {}
        self._clean: dict[str, Outcomes] = {}

    def result_with_new_rows(self, changed: Benchmark) -> Result:
        if changed.is_clean:
            # Retention, relative mCE and the ImageNet-200 gap all rest on the clean rows.
            self._scored.clear()
        self._scored.pop(changed.name, None)
        for name, benchmark in BENCHMARKS.items():
            if name not in self._scored:
                self._scored[name] = self._score(benchmark)
        if self._scored[changed.name] is None:
            raise BenchbenchError(
                f"The {changed.name} rows just written to {self._folder.path} do not read back. "
                "Check the disk, or choose another folder with --out."
            )
        record = self._folder.record
        return Result(
            format=RESULT_FORMAT,
            name=record.name,
            identity=record.digest,
            model=record.model,
            precision=record.precision,
            benchmarks={name: scored for name in BENCHMARKS if (scored := self._scored[name])},
            environments=record.environments,
        )

    def _score(self, benchmark: Benchmark) -> BenchmarkResult | None:
        if (file := self._folder.finished(benchmark.name)) is None:
            return None
        outcomes = Outcomes.of(benchmark.as_recorded(file.header.setup), file.table)
        if benchmark.is_clean:
            self._clean[benchmark.name] = outcomes
        return score(outcomes, file.header.setup, self._clean.get(benchmark.clean))
