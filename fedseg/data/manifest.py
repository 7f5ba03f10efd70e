"""A run's data manifest (plan.json): its task, and the client, split and cache entry of each case."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator

from fedseg.data.cache import CachedCase
from fedseg.data.splits import Split
from fedseg.migrations.model import add_format_1_task
from fedseg.tasks.scheme import LabelScheme
from fedseg.tasks.supervision import FULL_SUPERVISION, Supervision
from fedseg.tasks.task import RegionPrior, Task


class ManifestCase(BaseModel):
    case: str
    client: str
    institution: str
    split: Split
    entry: str
    """The case's content key, which is the name of its directory in the cache."""
    signature: str
    stated_patient: str = ""
    """The value of the partition's `patient` column, if any."""
    patient: str = ""
    """An id that all visits of the patient share."""
    supervision: Supervision = FULL_SUPERVISION


class PlannedSettings(BaseModel):
    """The planner's contribution to a run's settings."""

    target: str
    settings: dict[str, Any]
    """The values that the planner chose, by dotted key."""
    around: list[str]
    """The keys that the planner would have chosen if the user had not set them."""


class Withdrawal(BaseModel):
    """A remote site's withdrawal from a run."""

    site: str
    from_round: int
    """The first round without the site: the round count plus one if it left just before the final evaluation."""
    back_in_round: int | None = None

    @property
    def is_active(self) -> bool:
        """Whether the site has not rejoined."""
        return self.back_in_round is None

    def describe(self, round_count: int) -> str:
        """Return a sentence for the report of a run with `round_count` rounds."""
        if self.back_in_round is not None:
            return f"Site {self.site} was withdrawn for rounds {self.from_round} to {self.back_in_round - 1}."
        period = f"from round {self.from_round} on" if self.from_round <= round_count else "after the last round"
        return f"Site {self.site} has withdrawn, {period}. Its cases are not scored."


class DataManifest(BaseModel):
    """Everything that the server and the clients need to know about the data."""

    task: Task
    labels: LabelScheme
    """The label scheme of predictions: that of the first training case that has all labels, if any."""
    cache: Path
    cases: list[ManifestCase]
    planned: PlannedSettings | None = None
    deployment: str | None = None
    """The run's id at remote sites. If it is set, `cases` have aliases, and neither entries nor signatures."""
    site_fingerprints: dict[str, str] = Field(default_factory=dict)
    absences: list[Withdrawal] = Field(default_factory=list)
    region_priors: tuple[RegionPrior, ...] = ()
    """Computed from the cached training cases, in a simulation whose evaluation.region_priors is empty."""
    unmasked_round_count: int = 0
    """The number of rounds that a deployed run had completed before it was resumed with secure aggregation."""
    has_declarations: bool = False
    """Whether the run reads the columns `annotated` and `channels`. Format 2 ignored them."""
    has_merged_task: bool = False
    """Whether `task` is the union of different tasks of remote sites, and so is sent with every request."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields if "task" in fields else add_format_1_task(fields)

    @property
    def checksum(self) -> str:
        """A hash of every case's id, client, institution, split and content. Runs store it, so it must not change."""
        rows = [(case.case, case.client, case.institution, case.split, case.entry) for case in self.cases]
        return hashlib.sha256(repr(rows).encode()).hexdigest()

    @property
    def training_case_counts(self) -> list[int]:
        """The number of training cases of each client that has any."""
        return list(Counter(case.client for case in self.cases if case.split == "train").values())

    def list_clients(self, *splits: Split) -> list[str]:
        """Return the clients that have a case in one of `splits`, or all clients if there are no `splits`."""
        return list(dict.fromkeys(case.client for case in self.cases if not splits or case.split in splits))

    def select_cases(self, client: str | None, *splits: Split) -> list[ManifestCase]:
        """Return the cases of `client` in `splits`. A `client` of None selects all clients."""
        return [case for case in self.cases if client in (None, case.client) and case.split in splits]

    def group_by_patient(self, cases: list[ManifestCase]) -> list[list[CachedCase]]:
        """Return the cache entries of `cases`, in one list per patient."""
        visits: dict[str, list[CachedCase]] = {}
        for case in cases:
            visits.setdefault(case.patient, []).append(self.get_cached_case(case))
        return list(visits.values())

    def get_cached_case(self, case: ManifestCase) -> CachedCase:
        return CachedCase(self.cache / case.entry)
