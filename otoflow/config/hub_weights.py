"""The pretrained weights on Hugging Face, pinned by revision and digest, and their download."""

import errno
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from otoflow import progress
from otoflow.errors import OtoflowError

CONFIG_FILE = "config.json"
TENSORS_FILE = "model.safetensors"
WEIGHT_FILES = (CONFIG_FILE, TENSORS_FILE)


@dataclass(frozen=True)
class HubWeights:
    repository: str
    revision: str = "main"
    """The commit to download."""
    digest: str | None = None
    """The SHA-256 of `WEIGHT_FILES`, concatenated, or None if the weights are not pinned."""


HUB_WEIGHTS = {
    "efficientnet_b0": HubWeights(
        "timm/efficientnet_b0.ra_in1k",
        "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        "063fb7d9750d9f1448456b9d8c47494d309b79b9fbe99b30a94fed281fd20e12",
    ),
    "convnext_tiny": HubWeights(
        "timm/convnext_tiny.fb_in22k",
        "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
        "86261607dfa68212a5df1259989175f05a44f144db21fb7a7f42276a1c44ae34",
    ),
    "mobilenetv2": HubWeights(
        "timm/mobilenetv2_100.ra_in1k",
        "5afa12513b048c79b9147a5d210e9bdc50035481",
        "8f559c6216bbf5c1d2197f3ca112837fdb71afbfdb89c6d5e8f4737102f9ac17",
    ),
    "resnet18": HubWeights(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "c79b4c6ca7c8304650f0f6cc801d1983cc946f4c43d0e5a7ffd6227c69d300c8",
    ),
    "resnet50": HubWeights(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "fc90ed6ba27e4ad9863ef8689dfb09b213bff5edd1e8aa9d0afa1d58375fb949",
    ),
    "resnet101": HubWeights("timm/resnet101.a1_in1k"),
    "resnet152": HubWeights("timm/resnet152.a1_in1k"),
    "densenet121": HubWeights(
        "timm/densenet121.ra_in1k",
        "92007b6200e0b4a4fe68cb4e3947022a928aaaae",
        "9812e00c76a808bee33c842cb478993c2f7ab8af68611420332a20ab4c04b053",
    ),
    "densenet201": HubWeights(
        "timm/densenet201.tv_in1k",
        "8d2e0f14ef7363343a1a15d6535db01e161ab3a9",
        "c5cc59fe43370db3edcd4ff1df7859a76d566722a65539820d9cabf1ccf18672",
    ),
    "vgg16": HubWeights(
        "timm/vgg16.tv_in1k",
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        "d7f85a08af91ae4e0eb9a9ffdc400b8e62fb3934a954609d022b252cf0e06440",
    ),
    "vgg19": HubWeights("timm/vgg19.tv_in1k"),
}


def fetch_hub_weights(backbone: str) -> Path:
    """Return the directory of the pinned revision of `backbone`, downloading it only if it is not cached."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    weights = HUB_WEIGHTS[backbone]
    paths = [
        try_to_load_from_cache(weights.repository, name, revision=weights.revision) for name in WEIGHT_FILES
    ]
    if not all(isinstance(path, str) for path in paths):
        try:
            with progress.report_step(f"Downloading {weights.repository}"):
                paths = [
                    hf_hub_download(weights.repository, name, revision=weights.revision)
                    for name in WEIGHT_FILES
                ]
        except Exception as error:
            raise OtoflowError(
                f"the weights of {backbone} could not be downloaded from "
                f"huggingface.co/{weights.repository}: {_describe_download_error(error)}. Alternatively, "
                "point HF_HOME at a cache that holds them, or name their directory in the recipe's "
                "encoder.weights"
            ) from error
    return Path(str(paths[0])).parent


def _describe_download_error(error: BaseException) -> str:
    """Return the cause and remedy of a failed download. The client wraps most in one exception type."""
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        return (
            "HF_HUB_OFFLINE is set, as it is in otoflow's container images, which hold the presets' "
            "backbones; use one of those, or unset it"
        )
    while not hasattr(error, "response") and error.__cause__ and not _is_local_error(error):
        error = error.__cause__
    match getattr(getattr(error, "response", None), "status_code", None):
        case None if _is_local_error(error):
            return f"{error}; check the cache directory's permissions and free space"
        case None:
            return f"the server cannot be reached ({error}); check the network, HTTPS_PROXY and SSL_CERT_FILE"
        case HTTPStatus.UNAUTHORIZED | HTTPStatus.FORBIDDEN as status:
            return f"access was denied (HTTP {status}); check HF_TOKEN, and that no proxy blocks the host"
        case HTTPStatus.TOO_MANY_REQUESTS:
            return "the rate limit was exceeded (HTTP 429); retry in a few minutes, or set HF_TOKEN"
        case status:
            return f"the server answered HTTP {status}; check HF_ENDPOINT, or retry later"


def _is_local_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EACCES, errno.ENOSPC, errno.EROFS)
