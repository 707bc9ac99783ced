"""A predictor's storage initializer: `python -m otoflow.cluster.fetch s3://BUCKET/MODEL DIRECTORY`."""

import sys
from pathlib import Path

from otoflow.errors import OtoflowError
from otoflow.model.directory import SPEC_FILE, ModelDirectory
from otoflow.storage.store import open_store, write_atomically


def fetch_model(uri: str, output_directory: Path) -> ModelDirectory:
    """Copy the model at `uri` to `output_directory`, verify its checksums, and return it."""
    source = open_store(uri)
    names = [name for name in source.keys() if "/" not in name]  # noqa: SIM118
    if SPEC_FILE not in names:
        raise OtoflowError(f"{uri} holds no {SPEC_FILE}; put there the files that `otoflow export` writes")
    for name in names:
        write_atomically(output_directory / name, source.read(name), durable=False)
    model = ModelDirectory.open(output_directory)
    model.verify_checksums()
    return model


if __name__ == "__main__":
    try:
        fetch_model(sys.argv[1], Path(sys.argv[2]))
    except (OtoflowError, OSError) as error:
        sys.exit(f"error: {error}")
