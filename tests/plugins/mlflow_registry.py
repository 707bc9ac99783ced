"""Real MLflow registries, on SQLite and on a server with MinIO, and tiny models to put in them."""

import itertools
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from minio import Minio
from mlflow import MlflowClient
from onnx import TensorProto, helper, numpy_helper

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.model.directory import (
    CARD_FILE,
    EVIDENCE_FILE,
    GRAPH_FILE,
    HISTORY_FILE,
    REPORT_FILE,
    ModelDirectory,
)
from otoflow.model.evaluation_results import (
    Comparison,
    EvaluationResult,
    Evidence,
    Gain,
    LabelResult,
    TrainingHistory,
    compute_model_fingerprint,
)
from otoflow.model.heat_maps import HEAT_MAPS_FILE
from otoflow.model.spec import Decision, ModelSpec
from otoflow.model.verdicts import ConfusionCounts
from otoflow.registry.append_only_log import AppendOnlyLog
from otoflow.registry.client import get_experiment_id, open_registry, suppress_mlflow_errors
from otoflow.registry.direct_reader import MODEL_SUBDIRECTORY
from otoflow.registry.lookup import load_version

BUCKET = "otoflow-models"
LABELS = ("normal", "earwax_plug", "tympanic_perforation")


def build_color_graph(bias):
    """Return an ONNX graph in which each label's logit is one channel's mean, divided by 255, plus `bias`."""
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["floats"], ["mean"], axes=[1, 2], keepdims=0),
        helper.make_node("Div", ["mean", "white"], ["embedding"]),
        helper.make_node("Add", ["embedding", "bias"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "colours",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, [None, None, None, 3])],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 3])
            for name in ("logits", "embedding")
        ],
        [
            numpy_helper.from_array(np.float32(value), name)
            for name, value in (("white", 255), ("bias", [bias] * 3))
        ],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString()


@pytest.fixture
def create_tiny_model(tmp_path):
    """`create_tiny_model(baseline, gain)` creates a model that has `gain` over `baseline` and the prior."""
    numbers = itertools.count(1)

    def create_model(baseline=None, gain=0.3, graph=None, **changes):
        number = next(numbers)
        directory = tmp_path / f"model-{number}"
        directory.mkdir()
        overall = Gain(value=gain, error=0.03, unit_count=100)
        recall = {"tympanic_perforation": Gain(value=0, error=0, unit_count=20, challenger_total=18)}
        counts = ConfusionCounts(true_positives=18, false_positives=0, false_negatives=2, true_negatives=30)
        result = LabelResult(support=20, metrics={}, counts=counts)
        labels = dict.fromkeys(changes.get("decisions", LABELS), result)
        evidence = Evidence(
            overall=EvaluationResult(images=100, groups=50, metrics={}, labels=labels),
            sources={},
            method="Made up for a test.",
            over_prior=Comparison(rival=None, overall=overall),
            over_champion=baseline
            and Comparison(rival=compute_model_fingerprint(baseline.spec), overall=overall, recall=recall),
        )
        files = {
            GRAPH_FILE: graph or build_color_graph(number / 100 - 0.5),
            EVIDENCE_FILE: evidence.to_json(),
        }
        files |= {
            HISTORY_FILE: TrainingHistory().to_json(),
            CARD_FILE: b"",
            REPORT_FILE: b"",
            HEAT_MAPS_FILE: b"",
        }
        for name, data in files.items():
            (directory / name).write_bytes(data)
        spec = ModelSpec(
            recipe=Recipe(), taxonomy=Taxonomy.load(), decisions=dict.fromkeys(LABELS, Decision())
        )
        return ModelDirectory.write_manifest(directory, spec.replace(**changes))

    return create_model


@dataclass
class RegistryFixture:
    client: MlflowClient
    create_model: object

    def add_version(self, baseline=None, gain=0.3, **changes):
        """Register a tiny model that was compared with version `baseline`. Return its number."""
        return self.store_model(self.create_model(baseline and load_version(baseline)[1], gain, **changes))

    def store_model(self, model):
        """Register `model` without the pyfunc's code, which takes seconds to upload. Return its number."""
        AppendOnlyLog.open(self.client)
        run = self.client.create_run(get_experiment_id(self.client)).info
        self.client.log_artifacts(run.run_id, str(model.path), MODEL_SUBDIRECTORY)
        tags = {"synthetic": str(model.spec.synthetic).lower()}
        number = str(self.client.create_model_version("otoflow", run.artifact_uri, run.run_id, tags).version)
        self.set_alias(number, "challenger")
        return number

    def overwrite_file(self, number, file, data, scratch_directory):
        """Replace a stored file of version `number`, without updating its checksum."""
        (scratch_directory / file).write_bytes(data)
        run = self.client.get_model_version("otoflow", number).run_id
        self.client.log_artifact(run, str(scratch_directory / file), MODEL_SUBDIRECTORY)

    def set_alias(self, number, name="champion"):
        """Set an alias directly, as the MLflow UI does."""
        self.client.set_registered_model_alias("otoflow", name, number)

    def get_tags(self, number):
        return self.client.get_model_version("otoflow", number).tags

    @property
    def champion(self):
        number = self.client.get_registered_model("otoflow").aliases.get("champion")
        return number and str(number)


@pytest.fixture(scope="session")
def mlflow_server(minio_server, find_free_port, run_server_process, tmp_path_factory):
    """The address of an `mlflow server` that proxies artifacts to MinIO."""
    address, user, password = minio_server.values()
    minio = Minio(address.removeprefix("http://"), access_key=user, secret_key=password, secure=False)
    minio.make_bucket(BUCKET)
    directory, port = tmp_path_factory.mktemp("mlflow"), find_free_port()
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        1,
    ]
    command += [
        "--backend-store-uri",
        f"sqlite:///{directory}/db",
        "--artifacts-destination",
        f"s3://{BUCKET}",
    ]
    environment = os.environ | minio_server | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    url = f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        log = stack.enter_context(Path(directory, "log").open("w"))
        stack.enter_context(
            run_server_process(
                command, f"{url}/health", env=environment, cwd=directory, stdout=log, stderr=log
            )
        )
        yield url


@pytest.fixture(scope="session")
def sqlite_home(tmp_path_factory):
    """Shared, because creating MLflow's tables takes seconds."""
    return tmp_path_factory.mktemp("registry-home")


def _create_empty_registry(create_model):
    with open_registry() as client, suppress_mlflow_errors("RESOURCE_DOES_NOT_EXIST"):
        client.delete_registered_model("otoflow")
    return RegistryFixture(client, create_model)


@pytest.fixture
def sqlite_registry(home, sqlite_home, create_tiny_model, monkeypatch):
    monkeypatch.setenv("OTOFLOW_HOME", str(sqlite_home))
    return _create_empty_registry(create_tiny_model)


@pytest.fixture
def server_registry(home, mlflow_server, create_tiny_model, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    return _create_empty_registry(create_tiny_model)


@pytest.fixture(params=["sqlite_registry", "server_registry"])
def any_registry(request):
    return request.getfixturevalue(request.param)
