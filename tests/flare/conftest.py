import pytest

from otoflow.flare.local_cluster import LocalFederation
from otoflow.flare.transport import FlareTransport
from tests.flare import echo_site


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """A real server and the sites `north` and `south`, which reply with the reversed request."""
    directory = tmp_path_factory.mktemp("echo")
    sites = {"north": directory, "south": directory}
    with LocalFederation(sites, directory, site_entry_point=[echo_site.__file__]) as local_federation:
        yield local_federation


@pytest.fixture(scope="module")
def transport(federation):
    with FlareTransport(federation.admin_kit) as flare_transport:
        flare_transport.connect(["north", "south"], 240)
        yield flare_transport
