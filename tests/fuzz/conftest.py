import pytest

from tests.serving.conftest import shared_client  # noqa: F401


@pytest.fixture
def client(shared_client, caplog):  # noqa: F811
    """Yield the shared client, and fail if its server logs a traceback during the test."""
    yield shared_client
    errors = [record for record in caplog.get_records("call") if record.exc_info]
    assert not errors, errors[0].exc_text
