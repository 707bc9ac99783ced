"""Fixtures that write small labelled sources and ingest them."""

import io

import numpy as np
import pytest
from PIL import Image

from otoflow.config.taxonomy import Taxonomy
from otoflow.ingestion import ingest


@pytest.fixture(scope="session")
def create_noise_jpeg():
    """`create_noise_jpeg(seed)` returns a small JPEG that is dissimilar to that of any other seed."""

    def create_jpeg(seed):
        cells = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(cells).resize((64, 64)).save(buffer, "JPEG", quality=95)
        return buffer.getvalue()

    return create_jpeg


@pytest.fixture
def write_labelled_source(tmp_path, create_noise_jpeg):
    """A call with `{"Normal/a.jpg": 1, "labels.csv": "..."}` returns a directory. An int seeds a JPEG."""

    def write_files(files, name="clinic"):
        for path, content in files.items():
            data = create_noise_jpeg(content) if isinstance(content, int) else content
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return write_files


@pytest.fixture
def ingest_into_store(store):
    """`ingest_into_store(*sources)` ingests into the test's store, by default with the built-in taxonomy."""

    def run_ingestion(*sources, taxonomy=None, **options):
        return ingest.ingest_sources(store, list(map(str, sources)), taxonomy or Taxonomy.load(), **options)

    return run_ingestion
