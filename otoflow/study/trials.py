"""A trial specifies how one model is trained and tested. Its result is stored under its inputs' hash."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ClassVar

from pydantic import Field

import otoflow
from otoflow.config.recipe import Recipe
from otoflow.data.withdrawals import check_not_erased
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.plan import FederationSettings
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.serialization import ImmutableModel, VersionedDocument, compute_sha256
from otoflow.storage.store import Store
from otoflow.study.cohort import StudyCohort
from otoflow.study.splits import ClientPartition, Fold, HeldOutHospital

_PRESENTATION_MODULES = ("designs", "arm_metrics.py", "page.py", "plots.py", "report.py", "tracking.py")
"""The modules of this package that no trial's result depends on."""


class StudyTrial(ImmutableModel):
    recipe: Recipe
    split: Fold | HeldOutHospital
    clients: ClientPartition | None = None
    """None for central training."""
    federation: FederationSettings | None = None
    """None if each client trains alone."""
    repeat: int = 0
    """Distinguishes private runs, which differ only in their noise."""
    picture: str | None = None
    """The store key of an image on which to time the network and draw its feature maps."""


class NetworkProfile(ImmutableModel):
    """A network's size, latency and feature maps."""

    weights: int
    megabytes: float
    milliseconds: float
    processor: str
    maps: dict[str, str]
    """A PNG, as a data URI, for each stage."""


class TrialResult(VersionedDocument):
    """A trial's predictions. A test image has one row per trained model: several if clients train alone."""

    FORMAT: ClassVar[str] = "otoflow.study-cell"
    VERSION: ClassVar[int] = 1

    rows: tuple[int, ...]
    """Indices into the cohort's samples."""
    scores: tuple[tuple[float, ...], ...]
    found: tuple[tuple[bool, ...], ...]
    """Both have a column per cohort label. A label that a model did not learn scores 0 and is False."""
    history: TrainingHistory = Field(default_factory=TrainingHistory)
    epsilon: float | None = None
    seconds: float = 0
    probe: NetworkProfile | None = None


class TrialResultStore:
    """The stored results of a cohort's finished trials."""

    def __init__(self, store: Store, cohort: StudyCohort) -> None:
        self._store = store
        self._prefix = get_study_prefix(cohort)
        self._cohort = cohort.compute_fingerprint()
        self._dataset_id = cohort.version

    def compute_trial_hash(self, trial: StudyTrial) -> str:
        """Return the hash of everything that the result of `trial` depends on."""
        inputs = (
            self._cohort,
            trial.compute_fingerprint(),
            compute_encoder_id(trial.recipe.encoder),
            compute_code_digest(),
        )
        return compute_sha256(repr(inputs).encode())[:32]

    def load_result(self, trial: StudyTrial) -> TrialResult | None:
        """Return the result of `trial`, or None if it is missing or damaged."""
        key = self._get_result_key(trial)
        with suppress(FileNotFoundError, OtoflowError):  # A trial with a damaged result is run again.
            return TrialResult.from_json(self._store.read(key), key)
        return None

    def save_result(self, trial: StudyTrial, result: TrialResult) -> None:
        check_not_erased(self._store, [self._dataset_id])
        self._store.write(self._get_result_key(trial), result.to_json())

    def _get_result_key(self, trial: StudyTrial) -> str:
        return f"{self._prefix}/cells/{self.compute_trial_hash(trial)}.json"


def get_study_prefix(cohort: StudyCohort) -> str:
    """Return the store prefix for `cohort`, among the checkpoints that patient erasure deletes."""
    return f"checkpoints/{cohort.version}/studies"


@cache
def compute_code_digest() -> str:
    """Return the digest of the library's source, so that no release reuses another's results."""
    root = Path(otoflow.__file__).parent
    excluded_paths = [root / "study" / name for name in _PRESENTATION_MODULES]
    files = [file for file in sorted(root.rglob("*.py")) if not any(map(file.is_relative_to, excluded_paths))]
    return compute_sha256(b"".join(file.read_bytes() for file in files))
