"""A transport to sites in the coordinator's process, for studies and benchmarks. It passes the real bytes."""

from collections.abc import Mapping
from dataclasses import dataclass

from otoflow.federation.client.request_handler import Site


@dataclass(frozen=True)
class InProcessTransport:
    sites: Mapping[str, Site]

    def exchange_messages(self, requests: Mapping[str, bytes], timeout: float) -> Mapping[str, bytes]:
        return {
            name: self.sites[name].handle_request(data)
            for name, data in requests.items()
            if name in self.sites
        }
