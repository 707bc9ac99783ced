"""The pyfunc, through the request handler of `mlflow models serve`."""

import base64
import json
import sys

import mlflow.pyfunc
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations

from otoflow.registry.register import register_version


@pytest.fixture(scope="module")
def pyfunc(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("pyfunc")
        patch.setenv("OTOFLOW_HOME", str(home))
        register_version(model)
        patch.setattr(sys, "path", sys.path.copy())  # MLflow puts the version's own code first.
        return mlflow.pyfunc.load_model(str(next(home.glob("mlartifacts/**/MLmodel")).parent))


def post_invocation(pyfunc, body):
    data, content_type = (
        (body, "text/csv") if isinstance(body, str) else (json.dumps(body), "application/json")
    )
    response = invocations(data, content_type, pyfunc, None).response
    return json.loads(response, parse_constant=pytest.fail)["predictions"]


INPUT_FORMS = {
    "dataframe_split": lambda images: {
        "dataframe_split": {"columns": ["image"], "data": [[image] for image in images]}
    },
    "dataframe_split unnamed": lambda images: {"dataframe_split": {"data": [[image] for image in images]}},
    "dataframe_records": lambda images: {
        "dataframe_records": [{"image": image, "id": 1} for image in images]
    },
    "dataframe_records b64": lambda images: {
        "dataframe_records": [{"image": {"b64": image}} for image in images]
    },
    "instances": lambda images: {"instances": images},
    "instances b64": lambda images: {"instances": [{"b64": image} for image in images]},
    "instances named": lambda images: {"instances": [{"image": {"b64": image}} for image in images]},
    "inputs": lambda images: {"inputs": images},
    "inputs b64": lambda images: {"inputs": [{"b64": image} for image in images]},
    "inputs nested": lambda images: {"inputs": [[image] for image in images]},
    "inputs named": lambda images: {"inputs": {"image": images}},
    "csv": lambda images: pd.DataFrame({"image": images}).to_csv(index=False),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_every_input_form_takes_every_encoding_and_a_bad_image_fails_alone(
    form, pyfunc, sample_images, expected_predictions
):
    images = [
        base64.encodebytes(sample_images[0]).decode(),
        "not base64!",
        base64.urlsafe_b64encode(sample_images[1]).decode().rstrip("="),
        base64.b64encode(sample_images[1][:2000]).decode(),
        f"data:image/jpeg;base64,{base64.b64encode(sample_images[2]).decode()}",
    ]
    rows = post_invocation(pyfunc, INPUT_FORMS[form](images))
    assert [(row["scores"], row["labels"], row["error"]) for row in rows[::2]] == [
        (prediction.scores, prediction.labels, None) for prediction in expected_predictions
    ]
    for row, cause in zip(rows[1::2], ("not valid base64", "damaged"), strict=True):
        assert cause in row["error"] and row["needs_review"] and not row["labels"] and not row["scores"]


def test_python_callers_pass_bytes_or_base64_and_a_missing_image_fails_alone(
    pyfunc, sample_images, expected_predictions
):
    table = pyfunc.predict(
        pd.DataFrame({"image": [sample_images[0], None, base64.b64encode(sample_images[1])]})
    )
    assert table["scores"].tolist() == [expected_predictions[0].scores, {}, expected_predictions[1].scores]
    for single in (
        sample_images[0],
        {"image": sample_images[0]},
        {"image": {"b64": base64.b64encode(sample_images[0]).decode()}},
    ):
        assert pyfunc.predict(single)["scores"].tolist() == [expected_predictions[0].scores]


def test_the_site_comes_from_a_column_or_else_from_params(pyfunc, sample_images):
    image = base64.b64encode(sample_images[0]).decode()
    records = [{"image": image, "site": site} for site in ("elsewhere", None)]
    for params, expected_flags in (({}, [False, False]), ({"site": "North"}, [False, True])):
        rows = post_invocation(pyfunc, {"dataframe_records": records, "params": params})
        assert [row["site_validated"] for row in rows] == expected_flags
