"""One model on one benchmark: what does its work, its stored rows, its new ones, and the final file.

A job's `Inputs` make its images and its `Evaluator` answers them, so the loop knows no kind of benchmark.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, accepting, note, settle, texts, warn, warning_texts
from benchbench._core.ranks import Ranks
from benchbench._data.decode.batches import FILE_FACTS
from benchbench._data.index import ImageIndex
from benchbench._eval.audit import AuditLog, AuditSample, audit_record
from benchbench._eval.device_model import DeviceModel, invalid_logits
from benchbench._eval.inputs import FileOrder, Files, Inputs, RowPlan
from benchbench._eval.prepare.dry_run import changes_as_it_runs
from benchbench._eval.stored_rows import (
    ROW_KEY,
    Columns,
    RowCache,
    RowKeys,
    RowNumbers,
    RowUses,
    RowWriter,
    final_order,
)
from benchbench._eval.tuning import Tuner
from benchbench._metrics.base import text_codes
from benchbench._models.loaded_model import LoadedModel
from benchbench._options import Options
from benchbench._plugins import with_plugin_metrics
from benchbench._results.folder import RunFolder
from benchbench._results.rows import (
    Check,
    data_checksum,
    join_rows,
    null_column,
    release_freed_rows,
    with_group_column,
    without_pairing_rows,
)
from benchbench._results.schema import CleanReference, SkippedImage


@dataclass(frozen=True)
class ModelInput:
    """Some images as a model sees them, with the keys of their rows."""

    keys: RowKeys
    pixels: Tensor
    """uint8 N x H x W x 3, or floats N x 3 x H x W in 0..1."""
    logits: Tensor | None = None
    """What they gave with speed-ups, if they wait for the untouched model."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: slice) -> "ModelInput":
        return ModelInput(
            self.keys[part], self.pixels[part], None if self.logits is None else self.logits[part]
        )


class Evaluator(ABC):
    """What turns a job's images into rows, such as a `Predictor` or an `Attacker`.

    A run calls `refuse` and `prepare` on the class before it writes anything. For each pass over the files
    the loop calls `start`, then `add` for each batch, and then `finish`, or `flush` if it is interrupted.
    """

    order: ClassVar[FileOrder] = FileOrder.ANY
    """With any other order, a benchmark shares no decoded file with another."""
    needs_gradients: ClassVar[bool] = False

    @classmethod
    def refuse(cls, loaded: LoadedModel, benchmark: str) -> None:
        """Raise if a model of this kind cannot run on the benchmark."""
        return

    @classmethod
    @abstractmethod
    def prepare(cls, model: DeviceModel, benchmark: str, tuner: Tuner, rows: int) -> DeviceModel:
        """Raise unless the model can compute these rows, and return it as it is to run."""

    @classmethod
    def schedule(cls, jobs: Sequence["Job"], ranks: Ranks, batch_size: int) -> tuple[Files, list[RowPlan]]:
        """Return this rank's share of the files, and each job's rows of them."""
        inputs = [job.inputs for job in jobs]
        return inputs[0].schedule(inputs, ranks, batch_size, jobs[0].order)

    @classmethod
    def reusable(cls, job: "Job", stored: RowCache, found: RowNumbers) -> NDArray[np.bool_]:
        """Return which slots of the job's plan may keep the stored row that was `found` for their image."""
        return found >= 0

    @classmethod
    @abstractmethod
    def start(cls, jobs: Sequence["Job"], stack: ExitStack, sharing: int) -> list[Self]:
        """Return one for each of a model's jobs. The model is on the device until the stack is closed.

        `sharing` is how many jobs, of all models, share the device's memory.
        """

    @classmethod
    def changed_images(cls, stored: RowCache, rows: RowNumbers) -> NDArray[np.bool_]:
        """Return which of its stored rows hold other logits than the model gives for their inputs."""
        return np.zeros(len(rows), bool)

    @abstractmethod
    def add(self, images: ModelInput) -> None:
        """Take some images, whose rows it gives to the job's `record` now or later."""

    def finish(self) -> None:
        """Compute and record all the rows that still wait."""
        return

    def flush(self) -> None:
        """Record the rows that are already computed."""
        return


class Task(NamedTuple):
    """What one model has to do on one benchmark, and the objects that do it."""

    name: str
    """The model's, as the run calls it."""
    model: DeviceModel
    tuner: Tuner
    inputs: Inputs
    evaluator: type[Evaluator]
    order: FileOrder


class Job(ABC):
    """The rows of a task that one rank has to compute. A subclass says which, and what becomes of them."""

    plan: RowPlan
    lacking: NDArray[np.bool_]
    """For each slot of the plan, whether its row is yet to be computed."""
    audit: AuditLog

    def __init__(self, task: Task, options: Options) -> None:
        self.name, self.model, self.tuner, self.inputs, self.evaluator, self.order = task
        self.benchmark, self.image_index = task.inputs.benchmark, task.inputs.index
        self._options = options
        self._skipped: list[SkippedImage] = []
        self._notices: list[Notice] = []

    @property
    def may_speed_up(self) -> bool:
        """Whether the lacking rows may be computed with speed-ups."""
        return False

    @property
    def may_skip(self) -> bool:
        """Whether a file that cannot be read is left out."""
        return self._options.data.skip_unreadable

    @cached_property
    def _audited(self) -> AuditSample:
        conditions = [condition.key for condition in self.benchmark.conditions]
        return AuditSample(self._options.run.seed, self.image_index.ids, conditions, self.inputs.rows)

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

    def skip(self, slot: int, reason: str) -> None:
        """Note that a row's image cannot be read."""
        index, entry = self.image_index, self.plan.entry[slot]
        condition = asdict(index.benchmark.conditions[index.condition[entry]])
        self._skipped.append(SkippedImage(image=index.ids[index.image[entry]], reason=reason, **condition))

    def note_adapting(self) -> None:
        """Take note that scoring has changed the model, and raise unless that is accepted."""
        self._notices += settle(self.name, [changes_as_it_runs()], self._options.accepted)

    @abstractmethod
    def record(self, keys: RowKeys, columns: Columns) -> None:
        """Take the model's answers for some rows."""

    def save_if_due(self) -> None:
        """Start to save the recorded rows, if it is time."""
        return

    def save(self, *, has_adapted: bool = False) -> None:
        """Save the recorded rows, and wait for that."""
        return


def lacking_rows(jobs: Iterable[Job]) -> int:
    """Return how many rows the jobs have yet to compute."""
    return sum(int(np.count_nonzero(job.lacking)) for job in jobs)


class _RankReport(NamedTuple):
    """What a rank tells the first one at the end."""

    skipped: list[SkippedImage]
    uses: RowUses
    files: list[str]


class BenchmarkJob(Job):
    """A job for all the rows that the run folder lacks. Call `start`, `record`, `settle` and `commit`."""

    def __init__(
        self, task: Task, stored: RowCache, folder: RunFolder, options: Options, ranks: Ranks
    ) -> None:
        super().__init__(task, options)
        self._stored, self._store, self._header = stored, stored.store, stored.header
        self._folder, self._ranks = folder, ranks
        if self.order is FileOrder.SHUFFLED:
            self._notices.append(note(f"Scored in shuffled batches of {self.tuner.batch_size}."))
        self._is_settling = False
        """Whether the lacking rows are those that the audit has left in doubt."""

    @property
    def may_speed_up(self) -> bool:
        return not self._is_settling

    @property
    def may_skip(self) -> bool:
        # A file that has given a row before must give the one that replaces it.
        return super().may_skip and not self._is_settling

    def start(self, plan: RowPlan, writing: Executor) -> None:
        """Take this rank's rows, and find those that are stored."""
        self.plan, stored = plan, self._stored
        found = stored.find(self.image_index, plan.entry, plan.condition)
        slots = np.flatnonzero(found >= 0).astype(np.int32)
        # An explicit fp32 is for the confidences too.
        is_reused = np.isnan(stored.column("margin", found[slots], np.nan)) | (
            self._options.run.precision != "fp32"
        )
        is_reused &= self.evaluator.reusable(self, stored, found)[slots]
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
        self._writer = RowWriter(self.benchmark, self.image_index.ids, self._store, writing)

    def record(self, keys: RowKeys, columns: Columns) -> None:
        """Record rows up to the first one with invalid outputs, and raise if there is such a one."""
        if self._is_settling and not self.tuner.has_failed:
            margin = self.audit.margin[keys["slot"]]
            check = np.where(np.isnan(margin), 0, Check.RERUN).astype(np.int8)
            columns = {**columns, "check": check, "margin": margin}
        is_invalid = np.isnan(columns["confidence"]) | ~np.isfinite(columns.get("lipschitz", 0.0))
        sound = int(is_invalid.argmax()) if is_invalid.any() else len(keys)
        columns = {name: column[:sound] for name, column in columns.items()}
        self.audit.add(keys["slot"][:sound], columns)
        self._writer.record(keys[:sound], columns)
        if sound < len(keys):
            where = self.image_index.locate(int(self.plan.entry[keys["slot"][sound]]))
            if (condition := self.benchmark.conditions[keys["condition"][sound]]) != Condition():
                where += f" under {'' if condition.eps is None else f'{self.benchmark.name} at '}{condition}"
            raise invalid_logits(self.model.classifier.name, where, self.model.precision)

    def save_if_due(self) -> None:
        self._writer.save_if_due()

    def save(self, *, has_adapted: bool = False) -> None:
        self._writer.save()
        if has_adapted and self.order is not FileOrder.SHUFFLED:
            self._store.discard_added()  # No later run may trust them.

    def settle(self) -> None:
        """Mark as lacking the rows that the audit of all ranks leaves in doubt. All ranks must call it."""
        evidence = self._ranks.gather(self.audit.evidence()._replace(has_failed=self.tuner.has_failed))
        self.tuner.has_failed = any(item.has_failed for item in evidence)
        self.lacking = self.audit.settle(evidence)
        self._is_settling = True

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
        self.inputs.check_count(len(rows), len(skipped))
        rows, plugin_metrics = with_plugin_metrics(benchmark, _with_pairing_rows_marked(rows, image_index))
        rows = with_group_column(rows, image_index.ids, image_index.groups) if image_index.groups else rows
        of_order = image_index.class_order_notices if self.model.columns is None else []
        notices = accepting([*of_order, *image_index.notices, *self._notices], self._options.accepted)
        found = {
            "notices": notices or None,
            "accepted": self._options.accepted or None,
            "data_warnings": warning_texts(notices) or None,
            "left_out": image_index.left_out or None,
            "audit": audit_record(rows, threshold),
            "skipped": skipped,
            "grouping": image_index.grouping,
            "plugin_metrics": plugin_metrics or None,
            "data_checksum": data_checksum(without_pairing_rows(rows)),
            "assumptions": texts(notices, "assumption") or None,
            "run_with": self._clean_rows() if benchmark.scorer.records_clean_rows else None,
        }
        header = self._header.model_copy(update={"setup": setup.model_copy(update=found)})
        self._store.commit(header, rows, set_aside)
        if dropped := [name for name in self._store.metrics_before if name not in plugin_metrics]:
            warn(
                f"{benchmark.name}: this run has no plug-in for {', '.join(dropped)}, so the result no "
                f"longer holds that. Add {option('plugin')} to get it back; the rows are reused."
            )

    def _clean_rows(self) -> CleanReference | None:
        if not (clean := self._folder.finished(self.benchmark.clean)):
            return None
        setup = clean.header.setup
        return CleanReference(
            images=len(clean.table),
            paired=self.benchmark.source.shows_clean_images,
            data_checksum=setup.data_checksum,
            geometry=setup.geometry,
        )


def _with_pairing_rows_marked(rows: pa.Table, image_index: ImageIndex) -> pa.Table:
    """Set the `partner` column anew, since a reused row may have been in another sample."""
    image, ids = text_codes(rows["image"])
    photograph_of, originals = image_index.benchmark.source.photograph_of, image_index.pairing_only
    marks = np.array([photograph_of(name) in originals for name in ids])[image]
    return rows.set_column(rows.column_names.index("partner"), "partner", pa.array(marks, mask=~marks))


def _in_order(skipped: list[SkippedImage], benchmark: Benchmark) -> list[SkippedImage]:
    codes = {condition: code for code, condition in enumerate(benchmark.conditions)}
    return sorted(skipped, key=lambda item: (codes[Condition(item.corruption, item.severity)], item.image))
