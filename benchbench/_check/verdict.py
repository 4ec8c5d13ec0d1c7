"""The types that `benchbench.check` returns."""

from dataclasses import dataclass
from typing import Literal

from benchbench._core.errors import option
from benchbench._core.text import counted

Status = Literal["pass", "fail", "inconclusive"]
# The gate leaves out the notes with these words where its own method replaces them.
PAIRED_CHANGES = "Changes have paired"
SHARED_ROWS = "one run is a sample of the other, so both are scored on the rows they share"


@dataclass(frozen=True)
class Finding:
    """One rule's outcome. Figures are in percent, except a Lipschitz constant."""

    rule: str
    status: Status
    benchmark: str
    coverage: str
    images: int
    value: float
    baseline: float | None
    """The baseline's value, or None for a limit."""
    low: float
    high: float
    """`low` and `high` bound the change from the baseline, or the value itself for a limit."""
    message: str
    images_needed: int | None = None
    """For an inconclusive rule, about how many images would decide it."""
    attack: str | None = None
    """The norm, eps and steps of the attack behind the figure, if there is one."""
    tolerated: bool = False
    """Whether an inconclusive rule holds as measured, on all the rows, and lacks only proof."""
    answers: int | None = None
    """For a rule on a whole benchmark against the baseline, the number of rows that both runs have."""
    changed_answers: int | None = None
    """In how many of those the two predict different classes."""


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of a check. It is true if the run passed, and as text it says why."""

    name: str
    baseline: str | None
    strict: bool
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    passes: int | None = None
    """The forward passes that `gate` took, counting rows that it had stored before. `check` takes none."""

    def fails(self, finding: Finding) -> bool:
        """Return whether a finding fails the check: all do but a pass and, unless strict, a tolerated one."""
        return finding.status != "pass" and (self.strict or not finding.tolerated)

    @property
    def passed(self) -> bool:
        """Whether no finding fails the check."""
        return not any(map(self.fails, self.findings))

    def __bool__(self) -> bool:
        return self.passed

    @property
    def headline(self) -> str:
        """The outcome in a sentence or two, starting with Passed, Failed or Inconclusive."""
        statuses = [finding.status for finding in self.findings]
        words = {"fail": "failed", "inconclusive": "inconclusive", "pass": "passed"}
        counts = [f"{statuses.count(status)} {word}" for status, word in words.items() if status in statuses]
        outcome = "Failed" if not self.passed else "Inconclusive" if "inconclusive" in statuses else "Passed"
        earlier = "its baseline" if self.baseline == self.name else self.baseline
        against = f" against {earlier}" if earlier else ""
        rules = counted(len(statuses), "rule")
        if outcome == "Inconclusive":
            undecided = statuses.count("inconclusive")
            return (
                f"Inconclusive: {self.name}{against}. Every rule holds as measured, but for {undecided} of "
                f"{rules} a regression is not ruled out. {option('strict', True)} would fail this run."
            )
        why = "" if self.passed or "fail" in statuses else " The run is not shown to meet them."
        return f"{outcome}: {self.name}{against}. Of {rules}, {', '.join(counts)}.{why}"

    def __repr__(self) -> str:
        lines = []
        for finding in self.findings:
            attack = f" ({finding.attack})" if finding.attack else ""
            lines.append(f"{finding.status}: {finding.rule}{attack}: {finding.message}")
        return "\n".join([self.headline, *lines, *self.notes])
