"""The arguments that training, statistics and evaluation runs share: sites, settings and requester."""

import getpass
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from otoflow.errors import OtoflowError
from otoflow_api.paths import Address, to_address_list, to_optional_path
from otoflow_api.process import log

if TYPE_CHECKING:
    from otoflow.data.site_manifest import Unit
    from otoflow.federation.protocol.plan import FederationSettings, Plan
    from otoflow.operations.local_sites import LocalSiteOptions

Sites = Mapping[str, Address] | Iterable[str]
Settings = Address | Mapping[str, object] | None


@dataclass(frozen=True)
class SiteSelection:
    """Local sites, or the sites of the running server that `admin_kit` belongs to."""

    choices: "dict[str, LocalSiteOptions]"
    admin_kit: Path | None

    @classmethod
    def parse(
        cls,
        sites: Sites,
        labels: Mapping[str, Address] | None,
        budget: float | None,
        privacy_unit: "Unit | None",
        admin_kit: Address | None,
        taxonomy: Address | None,
    ) -> Self:
        from otoflow.operations.local_sites import LocalSiteOptions

        pairs = (
            sites.items() if isinstance(sites, Mapping) else [(name, "") for name in to_address_list(sites)]
        )
        sources = index_paths_by_site(pairs, "--site", not admin_kit)
        label_files = index_paths_by_site((labels or {}).items(), "--labels")
        if not sources:
            raise OtoflowError("no site is given; add --site NAME=SOURCE for each site")
        unknown_sites = label_files.keys() - sources.keys()
        if unknown_sites:
            raise OtoflowError(f"--labels names {', '.join(sorted(unknown_sites))}, which no --site does")
        if admin_kit and (any(sources.values()) or labels or budget is not None or privacy_unit):
            raise OtoflowError(
                "a running site's images, budget and unit are set by its own policy; with --admin-kit, give "
                "only --site NAME"
            )
        choices = {
            name: LocalSiteOptions(
                source, label_files.get(name), budget, privacy_unit, to_optional_path(taxonomy)
            )
            for name, source in sources.items()
        }
        return cls(choices, to_optional_path(admin_kit))

    def start_sites(self, plan: "Plan", dry_run: bool = False) -> AbstractContextManager[Path]:
        """Return a context that runs any local sites and their server, and yields the admin kit's
        directory.
        """
        from otoflow.operations.local_sites import run_local_federation

        if self.admin_kit:
            return nullcontext(self.admin_kit)
        return run_local_federation(self.choices, plan, log.warning, confirm_settings=not dry_run)


def index_paths_by_site(
    pairs: Iterable[tuple[str, Address]], option: str, needs_path: bool = True
) -> dict[str, str]:
    """Return the paths in `pairs` by lower-case site name.

    Raise on a duplicate name, or on an empty path if `needs_path`. `option` is named in the error.
    """
    paths: dict[str, str] = {}
    for raw_name, path in pairs:
        name = raw_name.strip().lower()
        if needs_path and not path:
            raise OtoflowError(
                f'{option} "{raw_name}" needs a name and a path, such as {option} north=images/north'
            )
        if name in paths:
            raise OtoflowError(f"{option} names {name} twice; give each site once, under a name of its own")
        paths[name] = os.fspath(path)
    return paths


def merge_settings(
    settings: Settings, no_privacy: bool, defaults: Mapping[str, object], **arguments: Any
) -> "FederationSettings":
    """Return `defaults`, overridden by `settings`, and then by the `arguments` that are not None."""
    from otoflow.operations.federated_run import parse_settings

    overrides = {name: value for name, value in arguments.items() if value is not None}
    if no_privacy:
        if "epsilon" in overrides:
            raise OtoflowError("--no-privacy and --epsilon contradict each other; give one of them")
        overrides["epsilon"] = None
    if isinstance(settings, Mapping):
        return parse_settings("", {**defaults, **settings}, overrides)
    settings_file = to_optional_path(settings)
    return parse_settings(settings_file.read_bytes() if settings_file else "", defaults, overrides)


def get_default_requester() -> str:
    try:
        return getpass.getuser()
    except OSError:  # A container's user id may have no name.
        return f"uid {os.getuid()}"
