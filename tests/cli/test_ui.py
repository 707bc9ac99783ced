from importlib.resources import files


def test_the_address_is_mlflows_page_of_the_models_versions(cli):
    """The route is `modelPage` in mlflow/server/js/src/model-registry/routes.ts."""
    result = cli("ui", MLFLOW_TRACKING_URI="https://user:secret@mlflow.example/")
    assert result.stdout == "Your MLflow UI is at https://mlflow.example/#/models/otoflow\n"
    scripts = (files("mlflow") / "server/js/build/static/js").glob("main.*.js")
    assert any(b'"/models/:modelName"' in script.read_bytes() for script in scripts)
