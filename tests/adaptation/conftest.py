import pytest

from otoflow.data.synthetic import CAMERAS, NEW_SITE_PREVALENCE, generate_site
from otoflow.operations.adaptation_run import AdaptationRequest, adapt_model


@pytest.fixture(scope="session")
def east_source(tmp_path_factory):
    """A source with one image of each of 40 patients, from a new camera and with a new finding."""
    directory = tmp_path_factory.mktemp("sources") / "east"
    generate_site(directory, 40, CAMERAS["east"], 2, NEW_SITE_PREVALENCE)
    for path in directory.glob("images/*-[12].jpg"):
        path.unlink()
    header, *rows = (directory / "labels.csv").read_text().splitlines(keepends=True)
    (directory / "labels.csv").write_text(header + "".join(row for row in rows if "-0.jpg" in row))
    return directory


@pytest.fixture(scope="session")
def adapted_home(tmp_path_factory):
    return tmp_path_factory.mktemp("adapted") / "home"


@pytest.fixture(scope="session")
def adaptation_result(model, east_source, adapted_home):
    """The result of adapting `model` to `east_source` under the name East, as with --output."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OTOFLOW_HOME", str(adapted_home))
        request = AdaptationRequest("East", [str(east_source)], is_local=True)
        return adapt_model(model, request, adapted_home.with_name("model"))
