"""The result types of the API functions."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from otoflow.federation.server.coordinator import SiteQuote
    from otoflow.model.evaluation_results import Estimate, Evidence
    from otoflow.model.prediction import Prediction
    from otoflow.model.spec import PrivacyGuarantee


@dataclass(frozen=True)
class Rejected:
    """A file that could not be used, and the reason."""

    path: str
    reason: str


@dataclass(frozen=True)
class Ingested:
    """A stored data set. The fields are the keys of `otoflow ingest --json`."""

    dataset: str
    images: int
    groups: int
    splits: dict[str, int]
    label_counts: dict[str, int]
    raters: list[str]
    copies: int
    conflicts: list[list[str]] = field(repr=False)
    rejected: list[Rejected]
    notes: list[str]
    audit: str
    findings: dict[str, Any] = field(repr=False)

    @classmethod
    def from_summary(cls, summary: dict[str, Any]) -> Self:
        """Return the result for an ingestion's JSON `summary`."""
        rejected: Any = [Rejected(**entry) for entry in summary["rejected"]]
        return cls(**summary | {"rejected": rejected})


@dataclass(frozen=True)
class Version:
    """A registered model version."""

    number: int
    folder: Path
    report: Path
    labels: tuple[str, ...]
    synthetic: bool
    privacy: "PrivacyGuarantee | None"
    evidence: "Evidence" = field(repr=False)
    data: Ingested | None = field(default=None, repr=False)
    """What a central run ingested. A federated run's images stay at the sites."""

    @property
    def metrics(self) -> dict[str, "Estimate"]:
        """The figures on the test split, each with its 95% interval."""
        return self.evidence.overall.metrics

    @classmethod
    def from_registry(cls, number: str, data: Ingested | None = None) -> Self:
        """Return the registered version `number`, with the ingestion result `data` of a central run."""
        from otoflow.model.directory import REPORT_FILE
        from otoflow.model.evaluation_results import Evidence
        from otoflow.registry.lookup import load_version

        _, model = load_version(number)
        return cls(
            number=int(number),
            folder=model.path,
            report=model.path / REPORT_FILE,
            labels=model.spec.labels,
            synthetic=model.spec.synthetic,
            privacy=model.spec.privacy,
            evidence=Evidence.from_model(model),
            data=data,
        )


@dataclass(frozen=True)
class Cost:
    """What a federated run would cost, and each site's answer to it."""

    epsilon: float
    """Infinite without privacy."""
    delta: float
    strategy: str
    rounds: int
    sites: dict[str, "SiteQuote"]


@dataclass(frozen=True)
class Predictions:
    """The findings for each image that could be read, in order, and the files that could not."""

    images: dict[Path, "Prediction"]
    rejected: list[Rejected]
    skipped: list[Rejected] = field(default_factory=list)
    """The files in the directories that are neither images nor clips."""
    files: dict[Path, list[Path]] = field(default_factory=dict)
    """The stills of each directory that was answered as an exam, in the order of its `file` indexes."""
    heat_maps: dict[Path, dict[str, Path]] = field(default_factory=dict)
    """The heat map files of each answer, by label, if they were requested."""
