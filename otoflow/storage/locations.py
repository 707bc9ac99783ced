"""The registry of every store prefix, home entry and pipeline artifact, and what erasure does with each.

`forget` erases everything that is marked "erased" here. The test suite fails when code writes a store key or
a home entry, or a pipeline declares an output artifact, that is not registered.
"""

from pathlib import Path
from typing import Literal, NamedTuple

type PatientDataPolicy = Literal["erased", "retained", "none"]
"""Whether a location holds data derived from one patient and, if so, whether `forget` removes that data."""


class StorageLocation(NamedTuple):
    name: str
    """The first path segment."""
    patient_data: PatientDataPolicy
    contents: str


class PipelineArtifact(NamedTuple):
    """A task's output, at RUN/TASK/NAME below the pipeline root, or on Kubeflow at RUN/TASK/ATTEMPT/NAME."""

    task: str
    name: str
    patient_data: PatientDataPolicy
    contents: str
    has_thumbnails: bool = False


STORE_LOCATIONS = (
    # In erasure order. "receipts" is last, because it identifies what an interrupted erasure has left.
    StorageLocation("site", "erased", "a site's manifest of images, labels and privacy units"),
    StorageLocation("checkpoints", "erased", "unfinished training, and studies' scores for each image"),
    StorageLocation("datasets", "erased", "each image's labels and pseudonyms"),
    StorageLocation("audits", "erased", "thumbnails and file names"),
    StorageLocation("enrolment.json", "erased", "each image's group, split and pseudonyms"),
    StorageLocation("appearance", "erased", "each image's descriptors"),
    StorageLocation("features", "erased", "each image's embeddings"),
    StorageLocation("images", "erased", "the images"),
    StorageLocation("feedback", "erased", "verdicts, with keyed digests of files and callers' references"),
    StorageLocation("receipts", "erased", "the pseudonyms of each image's patient"),
    StorageLocation("withdrawals.json", "retained", "keyed hashes, which keep an erased patient blocklisted"),
    StorageLocation("ledger", "retained", "keyed hashes, which keep spent ε attached to its patients"),
    StorageLocation("ledger-reply", "none", "a reply that has already left the site"),
    StorageLocation("ledger-anchor.json", "none", "the ledger's newest hash"),
    StorageLocation("keys", "none", "the pseudonym key"),
    StorageLocation("federation", "none", "the coordinator's checkpoints of aggregated updates"),
    StorageLocation("monitoring", "none", "each site's aggregates, and replicas' encrypted messages"),
    StorageLocation("locks", "none", "lock files"),
)

HOME_LOCATIONS = (
    StorageLocation("store", "erased", "the store"),
    StorageLocation("sites", "erased", "each local site's store, and its list of rejected files"),
    StorageLocation("runs", "erased", "local pipelines' data sets, thumbnails and unregistered models"),
    StorageLocation(
        "mlartifacts", "retained", "registered versions, which `forget` lists and the gate refuses"
    ),
    StorageLocation("models", "retained", "downloaded copies of registered versions"),
    StorageLocation("mlflow.db", "retained", "the registry, with the start of each version's card"),
    StorageLocation("mlflow.lock", "none", "a lock file"),
    StorageLocation("studies", "none", "aggregate results"),
    StorageLocation("evaluations", "none", "aggregate results"),
    StorageLocation("logs", "none", "the local federation's logs"),
    StorageLocation("tokens.json", "none", "hashes of tokens"),
    StorageLocation("tokens.json.lock", "none", "a lock file"),
    StorageLocation("cluster", "none", "an installation's manifests and credentials"),
    StorageLocation("demo", "none", "a home of generated images"),
)

DATASET_ARTIFACT = PipelineArtifact("ingest", "dataset", "erased", "each image's labels and pseudonyms")
"""Identifies a run's images. Erasure rewrites it, and deletes the run's other "erased" artifacts."""
ADAPTED_MODEL_ARTIFACT = PipelineArtifact("adapt", "model", "erased", "a model adapted to one site's images")
"""Its run has no DATASET_ARTIFACT, so erasure reads the data set ids from the model's adaptations."""
EVALUATED_MODEL_ARTIFACT = PipelineArtifact("evaluate", "model", "erased", "the model to be registered")

PIPELINE_ARTIFACTS = (
    DATASET_ARTIFACT,
    PipelineArtifact("ingest", "summary", "erased", "the names of rejected files"),
    PipelineArtifact("ingest", "audit", "erased", "thumbnails and file names", has_thumbnails=True),
    PipelineArtifact("augment", "preview", "erased", "thumbnails of augmented views", has_thumbnails=True),
    PipelineArtifact("augment", "views", "none", "the settings of the cached views"),
    PipelineArtifact("train", "model", "erased", "the model before evaluation"),
    EVALUATED_MODEL_ARTIFACT,
    PipelineArtifact("evaluate", "metrics", "none", "aggregate results"),
    PipelineArtifact("evaluate", "report", "none", "aggregate results"),
    ADAPTED_MODEL_ARTIFACT,
    PipelineArtifact("adapt", "metrics", "none", "aggregate results"),
    PipelineArtifact("adapt", "report", "none", "aggregate results"),
    PipelineArtifact("evaluate-version", "summary", "none", "aggregate results, without file names"),
    PipelineArtifact("evaluate-version", "metrics", "none", "aggregate results"),
    PipelineArtifact("evaluate-version", "report", "none", "aggregate results"),
    PipelineArtifact("federate-plan", "plan", "none", "the run's settings"),
    PipelineArtifact("federate-evaluate", "model", "retained", "a copy of the federated version"),
    PipelineArtifact("federate-evaluate", "metrics", "none", "aggregate results"),
    PipelineArtifact("federate-evaluate", "report", "none", "aggregate results"),
    PipelineArtifact("study-report", "report", "none", "aggregate results"),
    PipelineArtifact("study-report", "results", "none", "aggregate results"),
)


def list_store_directories(home: Path) -> list[Path]:
    """Return the home's own store and those of its local sites, in the order in which they are locked."""
    return [home / "store", *sorted(home.glob("sites/*/store"))]
