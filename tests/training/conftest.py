import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import generate_site
from otoflow.ingestion.ingest import ingest_sources
from otoflow.storage.store import open_store


@pytest.fixture(scope="session")
def store_and_dataset(tmp_path_factory):
    """A store, and a data set in it of about 50 generated images."""
    root = tmp_path_factory.mktemp("small")
    store = open_store(root / "store")
    return store, ingest_sources(store, [str(generate_site(root / "site", 20))], Taxonomy.load()).dataset
