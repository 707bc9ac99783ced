"""Imported once by the fork server, so that each fault injection process starts in milliseconds."""

import otoflow  # isort: skip  Turns telemetry off before MLflow is imported.

import mlflow.store.model_registry.sqlalchemy_store
import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

import otoflow.cluster.bundles
import otoflow.promotion.promote
import otoflow.registry.register  # noqa: F401
