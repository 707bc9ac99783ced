"""The Python API of otoflow: the functions that its commands call.

They are separate from the library `otoflow`, which does not import the pipelines that they run.
"""

from otoflow.errors import OtoflowError
from otoflow.progress import listening
from otoflow_api.adaptation import Adapted, adapt
from otoflow_api.central import IngestPreview, ingest, preview_ingest, run
from otoflow_api.evaluation import evaluate
from otoflow_api.federated import close_run, federate
from otoflow_api.federated_queries import (
    FederatedEvaluation,
    FederatedStatistics,
    collect_statistics,
    evaluate_at_sites,
)
from otoflow_api.feedback import export_feedback_labels
from otoflow_api.prediction import load_model, predict
from otoflow_api.registry import (
    Promotion,
    PromotionRefusedError,
    VersionList,
    export,
    promote,
    rollback,
    versions,
)
from otoflow_api.results import Cost, Ingested, Predictions, Rejected, Version
from otoflow_api.studies import Studied, study

__all__ = [
    "Adapted",
    "Cost",
    "FederatedEvaluation",
    "FederatedStatistics",
    "IngestPreview",
    "Ingested",
    "OtoflowError",
    "Predictions",
    "Promotion",
    "PromotionRefusedError",
    "Rejected",
    "Studied",
    "Version",
    "VersionList",
    "adapt",
    "close_run",
    "collect_statistics",
    "evaluate",
    "evaluate_at_sites",
    "export",
    "export_feedback_labels",
    "federate",
    "ingest",
    "listening",
    "load_model",
    "predict",
    "preview_ingest",
    "promote",
    "rollback",
    "run",
    "study",
    "versions",
]
