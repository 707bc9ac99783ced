"""Requests that a running site refuses, sent through NVFlare's own admin client."""

import json
import time
from contextlib import closing

import pytest
from nvflare.fuel.flare_api.api_spec import AuthenticationError, AuthorizationError
from nvflare.private.defs import SysCommandTopic, TrainingTopic
from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors

from otoflow.flare.job import APP_DOCUMENTS, write_documents, write_job
from otoflow.flare.job_allowlist import restrict_admin_commands
from otoflow.flare.transport import open_session

CLIENT_CONFIG = "config/config_fed_client.json"


@pytest.fixture(scope="module")
def session(federation, tmp_path_factory):
    session = open_session(federation.admin_kit, tmp_path_factory.mktemp("admin"))
    yield session
    session.close()


def write_job_with_custom_site_app(directory, files):
    """The server gets the allowed app, so that only the site can reject the job."""
    job_directory = write_job(directory / "job", ["north"])
    write_documents(job_directory / "other", APP_DOCUMENTS | files)
    metadata = json.loads((job_directory / "meta.json").read_text())
    write_documents(
        job_directory, {"meta.json": metadata | {"deploy_map": {"app": ["server"], "other": ["north"]}}}
    )
    return str(job_directory)


def get_rejection_message(session, job_directory):
    job_id, deadline = session.submit_job(job_directory), time.monotonic() + 240
    while (
        not (metadata := session.get_job_meta(job_id)).get("job_deploy_detail")
        and time.monotonic() < deadline
    ):
        time.sleep(0.2)
    assert metadata["status"] == "FINISHED:FAILED_TO_RUN"
    return next(line for line in metadata["job_deploy_detail"] if line.startswith("north:"))


@pytest.mark.parametrize("name", ["custom/extra.py", "config/extra.py"])
def test_a_job_that_contains_code_is_rejected(session, tmp_path, name):
    assert "carries code" in get_rejection_message(
        session, write_job_with_custom_site_app(tmp_path, {name: 1})
    )


def test_a_job_that_names_an_unknown_class_is_rejected(session, tmp_path):
    unknown_component = {
        "id": "other",
        "path": "nvflare.app_common.widgets.event_recorder.ClientEventRecorder",
    }
    files = {CLIENT_CONFIG: APP_DOCUMENTS[CLIENT_CONFIG] | {"components": [unknown_component]}}
    assert "does not allow" in get_rejection_message(session, write_job_with_custom_site_app(tmp_path, files))


def test_a_sites_certificate_cannot_submit_jobs(federation, tmp_path):
    kit = federation.authority.issue_site("east", tmp_path / "kit")
    with (
        pytest.raises((AuthenticationError, AuthorizationError)),
        closing(open_session(kit, tmp_path)) as session,
    ):
        session.submit_job(str(write_job(tmp_path / "job", ["south"])))


def test_the_admin_kit_opens_no_shell(session):
    with pytest.raises(AuthorizationError):
        session.ls_target("server")
    assert session.ls_target("north") == "invalid_request"


def test_a_site_has_no_shell_even_for_a_server_that_skips_authorization(monkeypatch):
    def get_topics():
        return {
            topic
            for processor in ClientRequestProcessors.request_processors
            for topic in processor.get_topics()
        }

    monkeypatch.setattr(
        ClientRequestProcessors, "request_processors", [*ClientRequestProcessors.request_processors]
    )
    forbidden_topics = {SysCommandTopic.SHELL, SysCommandTopic.REPORT_ENV, TrainingTopic.SHUTDOWN}
    assert forbidden_topics <= get_topics()
    restrict_admin_commands()
    assert not forbidden_topics & get_topics()
