"""One model on one benchmark: its stored rows, its new ones, and the final file."""

from collections.abc import Collection
from concurrent.futures import Executor
from dataclasses import asdict
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import accepting, note, settle, texts, warn, warning_texts
from benchbench._core.runtime.distributed import Ranks
from benchbench._data.decode.batches import FILE_FACTS
from benchbench._data.index import ImageIndex
from benchbench._data.plan import geometry_for, setup_for
from benchbench._data.sampling import SourceImages
from benchbench._eval.audit import AuditLog, AuditSample, audit_record
from benchbench._eval.inference.device_model import DeviceModel, invalid_logits
from benchbench._eval.inference.steadiness import ADAPTS
from benchbench._eval.inference.tuning import Tuner
from benchbench._eval.recheck import Recheck
from benchbench._eval.row_cache import RowCache, Uses, final_order, with_needed_columns
from benchbench._eval.row_writer import ROW_KEY, Columns, RowKeys, RowWriter
from benchbench._eval.schedule import RowPlan
from benchbench._metrics.outcomes import text_codes
from benchbench._metrics.score_run import with_plugin_metrics
from benchbench._options import Options
from benchbench._results.folder import RunFolder
from benchbench._results.rows import (
    ROWS_FORMAT,
    Check,
    RowsHeader,
    data_checksum,
    join_rows,
    null_column,
    release_freed_rows,
    without_partners,
)
from benchbench._results.schema import CleanReference, SkippedImage


class _RankReport(NamedTuple):
    """What a rank tells the first one at the end."""

    skipped: list[SkippedImage]
    uses: Uses
    files: list[str]


class BenchmarkJob:
    """The state of one model on one benchmark, on one rank. Call `start`, `record`, `settle` and `commit`."""

    def __init__(
        self,
        device_model: DeviceModel,
        tuner: Tuner,
        benchmark: Benchmark,
        image_index: ImageIndex,
        folder: RunFolder,
        options: Options,
        ranks: Ranks,
        running: Collection[str] = (),
        *,
        is_gate: bool = False,
    ) -> None:
        """Take as `running` the names of all the benchmarks that the model runs on."""
        self.device_model, self.tuner, self.image_index = device_model, tuner, image_index
        self._folder, self._options, self._ranks = folder, options.run, ranks
        self._accepted = options.accepted
        self.sources, sample, model = None, image_index.sample, folder.record.model
        if isinstance(benchmark, ComputedBenchmark):
            self.sources = SourceImages(benchmark, image_index)
            sample = self.sources.sample
            benchmark = benchmark.with_perturbation(drawn_from=self.sources.drawn_from)
        self.benchmark, self.model = benchmark, model
        setup = setup_for(benchmark, model, options.data)
        setup = setup.model_copy(update={"sample": sample, "no_speedups": options.run.no_speedups or None})
        self.framing = tuple(
            geometry_for(benchmark, item, model, options.data) for item in image_index.benchmark.conditions
        )
        """The geometry for each condition of the files."""
        # --accept may also be for a model that shows only on real images that it adapts.
        self.shuffles = "batch-dependent" in self._accepted
        """Whether the model may depend on its batch, which must then hold several classes."""
        self._header = RowsHeader(
            format=ROWS_FORMAT,
            model=folder.record.digest,
            setup=setup,
            batch_size=ranks.from_first(tuner.batch_size) if self.shuffles else None,
            by_gate=is_gate or None,
        )
        self._notices = [note(f"Scored in shuffled batches of {tuner.batch_size}.")] if self.shuffles else []
        self.recheck: Recheck | None = None
        """Set if the job only computes some stored rows again."""
        self._store = folder.row_store(benchmark.name, self._header)
        # By name, since a network drive may list a folder differently for each node.
        rows = self._store.load(ranks.from_first(self._store.cached_files()))
        ranks.check_alike(
            len(rows), f"stored rows in {folder.path}", "Give --out a folder that all nodes share."
        )
        self._stored = RowCache(benchmark, with_needed_columns(rows, benchmark, running))
        self._skipped: list[SkippedImage] = []
        self.is_settling = False
        """Whether the lacking rows are those that the audit has left in doubt."""

    def start_recheck(self, plan: RowPlan, writing: Executor, precision: str) -> Recheck:
        """Mark a sample of the stored rows as lacking, in place of `start`. Nothing is then saved."""
        self.plan, self.lacking = plan, np.zeros(len(plan.entry), bool)
        self.recheck = Recheck(self._stored, self.benchmark, self.image_index, plan, precision)
        self.lacking[self.recheck.slots] = True
        self.row_writer = RowWriter(self.benchmark, self.image_index.ids, self._store, writing)
        return self.recheck

    def start(self, plan: RowPlan, writing: Executor) -> None:
        """Take this rank's rows, and find those that are stored."""
        self.plan, stored = plan, self._stored
        found = stored.find(self.image_index, plan.entry, plan.condition)
        slots = np.flatnonzero(found >= 0).astype(np.int32)
        # An explicit fp32 is for the confidences too.
        is_reused = np.isnan(stored.column("margin", found[slots], np.nan)) | (
            self._options.precision != "fp32"
        )
        self._uses = stored.uses(found[slots[is_reused]], found[slots[~is_reused]])
        slots, self.reused = slots[is_reused], len(self._uses.reused)
        self.lacking = np.ones(len(found), bool)
        self.lacking[slots] = False
        self.audit = AuditLog(len(found))
        nulls = {"check": 0, "margin": np.nan, "margin_error": np.nan}
        self.audit.add(
            slots, {name: stored.column(name, self._uses.reused, null) for name, null in nulls.items()}
        )
        self.tuner.has_failed |= self.audit.evidence().has_failed
        self.row_writer = RowWriter(self.benchmark, self.image_index.ids, self._store, writing)

    @cached_property
    def _audited(self) -> AuditSample:
        rows = self.sources.passes if self.sources else len(self.image_index)
        conditions = [condition.key for condition in self.benchmark.conditions]
        return AuditSample(self._options.seed, self.image_index.ids, conditions, rows)

    def lacking_between(self, first: int, last: int) -> NDArray[np.intp]:
        """Return the slots of the lacking rows of these files and those between them."""
        start, end = self.plan.file.searchsorted(np.array([first, last + 1], np.int32))
        return np.asarray(start + np.flatnonzero(self.lacking[start:end]))

    def keys(self, slots: NDArray[np.integer], facts: NDArray[np.void]) -> RowKeys:
        """Return the keys of these rows, given what decoding found out about each one's file."""
        keys, image = np.empty(len(slots), ROW_KEY), self.image_index.image[self.plan.entry[slots]]
        keys["slot"], keys["image"], keys["label"] = slots, image, self.image_index.labels[image]
        keys["condition"] = self.plan.condition[slots]
        keys["is_audited"] = self._audited.holds(image, keys["condition"])
        keys[list(FILE_FACTS.names or ())] = facts
        return keys

    def record(self, keys: RowKeys, columns: Columns) -> None:
        """Record rows up to the first one with invalid outputs, and raise if there is such a one."""
        if self.recheck:
            self.recheck.record(keys["slot"], columns)
            return
        if self.is_settling and not self.tuner.has_failed:
            margin = self.audit.margin[keys["slot"]]
            check = np.where(np.isnan(margin), 0, Check.RERUN).astype(np.int8)
            columns = {**columns, "check": check, "margin": margin}
        is_invalid = np.isnan(columns["confidence"]) | ~np.isfinite(columns.get("lipschitz", 0.0))
        sound = int(is_invalid.argmax()) if is_invalid.any() else len(keys)
        columns = {name: column[:sound] for name, column in columns.items()}
        self.audit.add(keys["slot"][:sound], columns)
        self.row_writer.record(keys[:sound], columns)
        if sound < len(keys):
            where = self.image_index.locate(int(self.plan.entry[keys["slot"][sound]]))
            if (condition := self.benchmark.conditions[keys["condition"][sound]]) != Condition():
                where += f" under {f'{self.benchmark.name} at ' * self.benchmark.needs_gradients}{condition}"
            raise invalid_logits(self.device_model.classifier.name, where, self.device_model.precision)

    def skip(self, slot: int, reason: str) -> None:
        """Note that a row's image cannot be read."""
        index, entry = self.image_index, self.plan.entry[slot]
        condition = asdict(index.benchmark.conditions[index.condition[entry]])
        self._skipped.append(SkippedImage(image=index.ids[index.image[entry]], reason=reason, **condition))

    def discard(self) -> None:
        """Delete the rows that it has saved, so that no later run trusts them."""
        self._store.discard_added()

    def note_adapting(self) -> None:
        """Take note that scoring has changed the model, and raise unless that is accepted."""
        self._notices += settle(self._folder.record.name, [ADAPTS], self._accepted)

    def settle(self) -> None:
        """Mark as lacking the rows that the audit of all ranks leaves in doubt. All ranks must call it."""
        evidence = self._ranks.gather(self.audit.evidence()._replace(has_failed=self.tuner.has_failed))
        self.tuner.has_failed = any(item.has_failed for item in evidence)
        self.lacking = self.audit.settle(evidence)
        self.is_settling = True

    def commit(self) -> None:
        """Gather every rank's rows, and write the benchmark's file on the first. All ranks must call it."""
        reports = self._ranks.gather(_RankReport(self._skipped, self._uses, self._store.added_files))
        threshold, stored = self.audit.threshold, self._stored
        # For a full set these are worth a few hundred megabytes.
        del self.plan, self.audit, self.lacking, self._uses, self._stored
        if not self._ranks.is_first:
            return
        for report in reports[1:]:
            self._store.adopt(report.files)
        skipped = _in_order(
            [item for report in reports for item in report.skipped], self.image_index.benchmark
        )
        tables = [*stored.split([report.uses for report in reports])]
        del stored, reports
        self._write(tables, skipped, threshold)

    def _write(self, stored: list[pa.Table], skipped: list[SkippedImage], threshold: float) -> None:
        """Write the final file. `stored` holds the reused rows and those to set aside, and is emptied."""
        benchmark, image_index, setup = self.benchmark, self.image_index, self._header.setup
        set_aside, rows = stored.pop(), join_rows([stored.pop(), self._store.read_added()])
        if not len(rows):
            example = f" ({skipped[0].image}: {skipped[0].reason})" if skipped else ""
            raise BenchbenchError(
                f"No {benchmark.name} image can be read in {image_index.where}{example}. Get the set again."
            )
        if (order := final_order(benchmark, rows)) is not None:
            # A column at a time, so that the rows are never held twice.
            columns, schema = rows.columns, rows.schema
            del rows
            for position, field in enumerate(schema):
                release_freed_rows()
                columns[position] = (
                    null_column(len(order), field.type)
                    if columns[position].null_count == len(columns[position])
                    else columns[position].unify_dictionaries().take(order)
                )
            rows = pa.table(columns, schema=schema)
        if not self.sources and len(rows) + len(skipped) != len(image_index):
            raise AssertionError(f"{len(rows)} rows and {len(skipped)} skipped for {len(image_index)} files")
        rows, plugin_metrics = with_plugin_metrics(benchmark, _with_partners_marked(rows, image_index))
        of_order = image_index.class_order_notices if self.device_model.columns is None else []
        notices = accepting([*of_order, *image_index.notices, *self._notices], self._accepted)
        found = {
            "notices": notices or None,
            "accepted": self._accepted or None,
            "data_warnings": warning_texts(notices) or None,
            "left_out": image_index.left_out or None,
            "audit": audit_record(rows, threshold),
            "skipped": skipped,
            "plugin_metrics": plugin_metrics or None,
            "data_checksum": data_checksum(without_partners(rows)),
            "assumptions": texts(notices, "assumption") or None,
            "run_with": self._clean_rows() if benchmark.records_clean_rows else None,
        }
        header = self._header.model_copy(update={"setup": setup.model_copy(update=found)})
        self._store.commit(header, rows, set_aside)
        if dropped := [name for name in self._store.metrics_before if name not in plugin_metrics]:
            warn(
                f"{benchmark.name}: this run has no plug-in for {', '.join(dropped)}, so the result no "
                "longer holds that. Add --plugin to get it back; the rows are reused."
            )

    def _clean_rows(self) -> CleanReference | None:
        if not (clean := self._folder.finished(self.benchmark.clean)):
            return None
        setup = clean.header.setup
        return CleanReference(
            images=len(clean.table),
            paired=self.benchmark.shows_clean_images,
            data_checksum=setup.data_checksum,
            geometry=setup.geometry,
        )


def _with_partners_marked(rows: pa.Table, image_index: ImageIndex) -> pa.Table:
    """Set the `partner` column anew, since a reused row may have been in another sample."""
    image, ids = text_codes(rows["image"])
    is_partner = np.array([image_index.benchmark.source_of(name) in image_index.partners for name in ids])[
        image
    ]
    return rows.set_column(
        rows.column_names.index("partner"), "partner", pa.array(is_partner, mask=~is_partner)
    )


def _in_order(skipped: list[SkippedImage], benchmark: Benchmark) -> list[SkippedImage]:
    codes = {condition: code for code, condition in enumerate(benchmark.conditions)}
    return sorted(skipped, key=lambda item: (codes[Condition(item.corruption, item.severity)], item.image))
