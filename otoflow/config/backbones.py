"""The supported backbones, and the lookup of their weights.

Weights are two files in timm's layout. Serialised recipes reference them by digest, never by path.
"""

import hashlib
import os
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from otoflow import settings
from otoflow.config.hub_weights import CONFIG_FILE, HUB_WEIGHTS, TENSORS_FILE, WEIGHT_FILES, fetch_hub_weights
from otoflow.errors import OtoflowError, format_validation_error

PRETRAINED_REPOSITORIES = {backbone: weights.repository for backbone, weights in HUB_WEIGHTS.items()}
FROM_SCRATCH_BACKBONES = ("fenet5", "fenet5_gn")
BACKBONES = (*PRETRAINED_REPOSITORIES, *FROM_SCRATCH_BACKBONES)

WEIGHTS_PATH_VARIABLE = "OTOFLOW_WEIGHTS"

_StandardDeviation = Annotated[FiniteFloat, Field(gt=0)]


class InputScaling(BaseModel):
    """The per-channel mean and standard deviation that normalised pixels in [0, 1] during pretraining."""

    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    std: tuple[_StandardDeviation, _StandardDeviation, _StandardDeviation]


class _TimmConfig(BaseModel):
    architecture: str
    pretrained_cfg: InputScaling


def find_weights_directory(backbone: str, digest: str | None = None) -> Path:
    """Return the local directory of the weights with `digest`, or of the hub's weights if it is None."""
    return _find_weights_by_digest(backbone, digest) if digest else _find_hub_weights(backbone)


def compute_weights_digest(backbone: str, digest: str | None = None) -> str:
    """Return the SHA-256 of the weights that `digest` selects; None selects the hub's."""
    return _compute_digest(find_weights_directory(backbone, digest))


def read_input_scaling(backbone: str, directory: Path) -> InputScaling:
    """Return the input normalisation of the weights in `directory`, which must be for `backbone`."""
    for name in WEIGHT_FILES:
        if not (directory / name).is_file():
            raise OtoflowError(
                f"{directory / name} is missing; a weights directory contains {CONFIG_FILE} and "
                f"{TENSORS_FILE}, as huggingface.co/{PRETRAINED_REPOSITORIES[backbone]} does"
            )
    try:
        config = _TimmConfig.model_validate_json((directory / CONFIG_FILE).read_bytes())
    except ValidationError as error:
        raise OtoflowError(
            f"{directory / CONFIG_FILE} is not in timm's layout: {format_validation_error(error)}"
        ) from None
    if config.architecture != PRETRAINED_REPOSITORIES[backbone].removeprefix("timm/").partition(".")[0]:
        raise OtoflowError(
            f"{directory} holds weights of {config.architecture}, and the recipe's backbone is {backbone}; "
            "change one of them"
        )
    return config.pretrained_cfg


def copy_weights_to_cache(backbone: str, directory: Path) -> str:
    """Copy the weights in `directory` into this machine's cache, and return their digest."""
    read_input_scaling(backbone, directory)
    digest = _compute_digest(directory)
    cache_directory = _get_weights_cache_directory() / digest
    if not _has_digest(cache_directory, digest):
        try:
            cache_directory.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=cache_directory) as staging_directory:
                for name in WEIGHT_FILES:
                    shutil.copyfile(directory / name, Path(staging_directory, name)).replace(
                        cache_directory / name
                    )
        except OSError as error:
            raise OtoflowError(
                f"the weights could not be copied to {cache_directory} ({error.strerror}); set "
                f"{WEIGHTS_PATH_VARIABLE} to {directory} and write `weights: {digest}` in the recipe"
            ) from None
    return digest


def _get_weights_cache_directory() -> Path:
    return settings.get_cache_directory() / "weights"


def _find_weights_by_digest(backbone: str, digest: str) -> Path:
    entries = os.environ.get(WEIGHTS_PATH_VARIABLE, "").split(os.pathsep)
    search_paths = [Path(entry).expanduser() for entry in entries if entry]
    subdirectories = [
        config.parent for path in search_paths for config in sorted(path.glob(f"*/{CONFIG_FILE}"))
    ]
    for directory in (_get_weights_cache_directory() / digest, *search_paths, *subdirectories):
        if _has_digest(directory, digest):
            return directory.absolute()
    raise OtoflowError(
        f"the {backbone} weights with digest {digest} are not on this machine; copy their directory here "
        f"and add it to {WEIGHTS_PATH_VARIABLE}"
    )


def _find_hub_weights(backbone: str) -> Path:
    """Return the directory of the hub's weights, after checking them against their pinned digest."""
    directory = fetch_hub_weights(backbone)
    expected_digest = HUB_WEIGHTS[backbone].digest
    if expected_digest and not _has_digest(directory, expected_digest):
        raise OtoflowError(
            f"the {backbone} weights in {directory} have the digest {_compute_digest(directory)}, expected "
            f"{expected_digest}; delete {directory.parents[1]} to download them again, and check HF_ENDPOINT"
        )
    return directory


def _has_digest(directory: Path, digest: str) -> bool:
    return all((directory / name).is_file() for name in WEIGHT_FILES) and _compute_digest(directory) == digest


def _compute_digest(directory: Path) -> str:
    """Return the SHA-256 of the two files concatenated. They are read again only if they have changed."""
    file_stats = [(directory / name).stat() for name in WEIGHT_FILES]
    return _hash_weight_files(
        directory.absolute(), tuple((stat.st_size, stat.st_ctime_ns) for stat in file_stats)
    )


@cache
def _hash_weight_files(directory: Path, _file_stats: object) -> str:
    hasher = hashlib.sha256()
    for name in WEIGHT_FILES:
        with (directory / name).open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()
