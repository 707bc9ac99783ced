"""The options with which `cluster init` and `site add` choose an existing S3 service."""

from typing import TYPE_CHECKING, Annotated

import typer

from otoflow.errors import OtoflowError

if TYPE_CHECKING:
    from otoflow.cluster.object_store.external import ExternalStore

S3Endpoint = Annotated[
    str | None, typer.Option(metavar="URL", help="An existing S3 service, in place of the bundled store.")
]
S3Networks = Annotated[list[str] | None, typer.Option(metavar="CIDR", help="That service's addresses.")]
S3BucketPrefix = Annotated[
    str | None, typer.Option(metavar="PREFIX", help="What its bucket names start with.")
]


def parse_store_options(
    endpoint: str | None, networks: list[str] | None, bucket_prefix: str | None
) -> ExternalStore | None:
    """Return the validated store, or None if no option was given."""
    from otoflow.cluster.object_store.external import ExternalStore

    if not (endpoint or networks or bucket_prefix):
        return None
    if not (endpoint and networks):
        raise OtoflowError(
            "an existing S3 service needs both --s3-endpoint URL and --s3-network CIDR, since a network "
            "policy cannot name a host"
        )
    values = {"endpoint": endpoint.rstrip("/"), "networks": networks, "bucket_prefix": bucket_prefix or ""}
    return ExternalStore.from_values(values, "the S3 service")
