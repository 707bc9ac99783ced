"""The local sites of `otoflow federate`, each a directory with a policy, a store and a ledger.

The user administers every site. This module decodes no image and never contacts the coordinator.
"""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from otoflow import settings
from otoflow.data.provenance import ProvenanceBatch
from otoflow.data.site_manifest import SiteManifest, Unit
from otoflow.data.sources import Source
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.operations.federation_lock import hold_federation_lock
from otoflow.privacy.accounting import compute_epsilon
from otoflow.privacy.ledger import LedgerRefusalError
from otoflow.serialization import compute_sha256
from otoflow.storage.store import open_store, write_atomically

POLICY_FILE = "policy.yaml"
# A marker file. Until a site's first real run, the command line may still change its options.
_DRAFT_MARKER = "draft"


@dataclass(frozen=True)
class LocalSiteOptions:
    """A site's command-line options. None leaves a setting unchanged."""

    source: str
    labels: str | None = None
    budget: float | None = None
    unit: Unit | None = None
    taxonomy: Path | None = None


def get_sites_directory() -> Path:
    return settings.get_home_directory() / "sites"


def get_policy_path(name: str) -> Path:
    return get_sites_directory() / name / POLICY_FILE


def list_site_names() -> list[str]:
    return sorted(path.parent.name for path in get_sites_directory().glob(f"*/{POLICY_FILE}"))


def load_local_policies() -> dict[str, SitePolicy]:
    """Return each local site's policy, by site name."""
    return {name: load_local_policy(name) for name in list_site_names()}


def load_local_policy(name: str) -> SitePolicy:
    """Return the site's policy, with the store and ledger beside its file even if the home has moved."""
    path = get_policy_path(name)
    return SitePolicy.load(path).replace(
        store=str(path.with_name("store")), ledger=path.with_name("ledger.db"), replicate_ledger=True
    )


def compute_remaining_epsilon(policy: SitePolicy) -> float:
    """Return the largest ε, rounded down, of one more run that every open cohort with budget can join."""
    limit = policy.get_cost_limit(0)
    cohorts = policy.open_ledger().get_statement().cohorts
    remaining_costs = [limit - cohort.spent for cohort in cohorts if not cohort.opens_at] or [limit]
    mu_squared = min((cost for cost in remaining_costs if cost > 1e-6 * limit), default=0)
    return math.floor(100 * compute_epsilon(mu_squared, policy.delta) + 1e-4) / 100


@contextmanager
def run_local_federation(
    sites: Mapping[str, LocalSiteOptions],
    plan: Plan,
    notify: Callable[[str], None],
    confirm_settings: bool = True,
) -> Iterator[Path]:
    """Run `sites` and a server until the block ends, and yield the admin kit's directory.

    Args:
        notify: Called with each message for the user.
        confirm_settings: Fix the budgets and privacy units of new sites. A dry run passes False.
    """
    from otoflow.flare.local_cluster import LocalFederation

    with hold_federation_lock(), ExitStack() as rollback:
        ledger_errors = find_ledger_errors(load_local_policies())
        if ledger_errors:
            raise OtoflowError(
                f"{'; '.join(ledger_errors.values())}. No site here can run until then, since every "
                "ledger is asked which images it has charged"
            )
        for path in filter(Path.exists, map(get_policy_path, sites)):
            rollback.callback(write_atomically, path, path.read_bytes())  # A refused source is not saved.
        for name, policy in configure_sites(sites, plan.federation).items():
            budget = policy.epsilon_budget
            if sites[name].budget not in (None, budget):
                notify(
                    f"Site {name} keeps its budget of {budget:g}; only {get_policy_path(name)} can change it."
                )
        policy_paths = {name: get_policy_path(name) for name in sites}
        options = dict.fromkeys(sites, ("--recipe", plan.recipe.to_yaml()))
        with LocalFederation(policy_paths, settings.get_home_directory() / "logs", options) as federation:
            for name in sites:
                notify(f"Site {name}: {federation.read_ingestion_summary(name)}")
            check_images_disjoint(sites)
            for name in sites:
                _check_not_all_withheld(load_local_policy(name))
                _report_inherited_charges(load_local_policy(name), notify)
            rollback.pop_all()
            if confirm_settings:
                confirm_site_settings(sites)
            yield federation.admin_kit.directory


def find_ledger_errors(sites: Mapping[str, SitePolicy]) -> dict[str, str]:
    """Return the error message, with its remedy, of each site whose ledger cannot be opened."""
    ledger_errors = {}
    for name, policy in sites.items():
        try:
            policy.open_ledger()
        except LedgerRefusalError as error:
            ledger_errors[name] = f"site {name}: {error}"
    return ledger_errors


def configure_sites(
    sites: Mapping[str, LocalSiteOptions], federation: FederationSettings
) -> dict[str, SitePolicy]:
    """Validate the options of `sites`, write their policy files, and return the policies by site name."""
    _check_sources_disjoint({name: options.source for name, options in sites.items()})
    for name, options in sites.items():
        _check_site_options(name, options, federation)
    policies = {name: _configure_site(name, options, federation) for name, options in sites.items()}
    if federation.secure_aggregation:
        policies |= _pin_peers(policies, federation.honest_sites)
    return policies


def _pin_peers(policies: Mapping[str, SitePolicy], honest_count: int | None) -> dict[str, SitePolicy]:
    """Allow secure aggregation among `policies` at the new sites, and return those sites' policies."""
    peer_keys = {name: policy.read_public_key() for name, policy in policies.items()}
    pinned_policies = {}
    for name in filter(_is_draft, policies):
        policy = policies[name]
        current_count = policy.min_honest_sites if policy.pinned_sites == peer_keys.keys() else None
        pinned_policies[name] = policy.replace(
            peer_keys=peer_keys, min_honest_sites=honest_count or current_count or len(policies)
        )
        _write_policy(pinned_policies[name])
    return pinned_policies


def _write_policy(policy: SitePolicy) -> None:
    text = yaml.safe_dump(policy.model_dump(mode="json"), sort_keys=False)
    write_atomically(get_policy_path(policy.name), text.encode())


def _check_site_options(name: str, options: LocalSiteOptions, federation: FederationSettings) -> None:
    source = _resolve_source(options.source)
    if "://" not in source and not Path(source).exists():
        raise OtoflowError(
            f"site {name}: {options.source} does not exist; give a directory, a zip archive or "
            "s3://bucket/prefix"
        )
    # Before 0.3.0, a draft's marker held the budget if that was only the dry run's ε.
    marker = get_policy_path(name).with_name(_DRAFT_MARKER)
    has_budget = get_policy_path(name).exists() and not (marker.exists() and marker.read_text())
    if options.budget is None and not has_budget:
        raise OtoflowError(
            f"site {name} is new, so it needs --budget: the ε that any one patient may be charged over all "
            f"runs; --budget {2 * (federation.epsilon or 8):g} leaves room to train again"
        )


def _check_not_all_withheld(policy: SitePolicy) -> None:
    manifest = SiteManifest.read(open_store(policy.store))
    if manifest and manifest.held and not manifest.pictures:
        raise OtoflowError(
            f"every patient id of site {policy.name} is held back, so a run would spend its budget on no "
            f"data; if they are its earlier patients, run `otoflow site merge-ids --all --site {policy.name}`"
        )


def _report_inherited_charges(policy: SitePolicy, notify: Callable[[str], None]) -> None:
    if policy.open_ledger().get_statement().inherited:
        notify(
            f"Site {policy.name} has patients whom another ledger on this machine has charged. With those "
            f"charges it has spent ε = {policy.get_budget_status().epsilon_spent:.4g} of "
            f"{policy.epsilon_budget:g}. "
            "That applies to every patient in the same cohort, so to train on new patients alone, leave the "
            "earlier ones out of the source. If this is another hospital with the same patient ids, give it "
            "another site name."
        )


def confirm_site_settings(names: Collection[str]) -> None:
    """Fix these sites' budgets and privacy units, so that only an edit of their policy files changes them."""
    for name in names:
        get_policy_path(name).with_name(_DRAFT_MARKER).unlink(missing_ok=True)


def _configure_site(name: str, options: LocalSiteOptions, federation: FederationSettings) -> SitePolicy:
    """Write the policy of a new site, or point an existing one at its source. A budget is set only once."""
    path = get_policy_path(name)
    source = _resolve_source(options.source)
    previous_policy = SitePolicy.load(path) if path.exists() else None
    values = previous_policy.model_dump(mode="json") if previous_policy else {}
    if previous_policy is None or previous_policy.source != source or options.labels:
        values["labels"] = options.labels and _resolve_source(options.labels)
    # The paths follow the directory, so that a copied or moved home uses its own ledgers.
    values |= {"name": name, "source": source, "store": str(path.with_name("store"))}
    values |= {"ledger": str(path.with_name("ledger.db")), "replicate_ledger": True}
    if previous_policy is None or "image_capacity" not in previous_policy.model_fields_set:
        values["image_capacity"] = None  # Whoever can time a local site's replies can also read its images.
    if options.taxonomy:
        values["taxonomy"] = _resolve_source(str(options.taxonomy))
    is_draft = previous_policy is None or _is_draft(name)
    if is_draft:
        if options.budget is not None:
            values["epsilon_budget"] = options.budget
        if federation.delta != FederationSettings().delta:
            values["delta"] = federation.delta
        values["privacy_unit"] = options.unit or values.get("privacy_unit", "patient")
    policy = SitePolicy.from_values(values, f"site {name}")
    if options.unit not in (None, policy.privacy_unit):
        raise OtoflowError(
            f"site {name} protects each {policy.privacy_unit}, not each {options.unit}; leave "
            f"--privacy-unit out, or edit {path}"
        )
    if is_draft:
        write_atomically(path.with_name(_DRAFT_MARKER), b"")
    if policy != previous_policy or policy.model_fields_set != previous_policy.model_fields_set:
        _write_policy(policy)
    return policy


def _check_sources_disjoint(sources: Mapping[str, str]) -> None:
    """Raise OtoflowError if a source equals another site's source or is inside it."""
    all_sources = {
        name: policy.source for name, policy in load_local_policies().items() if not _is_draft(name)
    }
    all_sources |= {name: _resolve_source(source) for name, source in sources.items()}
    for name in sources:
        for other_name, source in all_sources.items():
            if other_name != name and Path(all_sources[name]).is_relative_to(source):
                raise _create_shared_images_error(name, other_name)


def check_images_disjoint(names: Collection[str]) -> None:
    """Raise OtoflowError if a site in `names` has an image of another, or one charged by any other site."""
    site_policies = load_local_policies()
    images: dict[str, set[str]] = {name: set() for name in names}
    for name in names:
        manifest = SiteManifest.read(open_store(site_policies[name].store))
        if manifest:
            for samples in manifest.pictures.values():
                images[name].update(sample.image for sample in samples)
    for other_name, policy in site_policies.items():
        ledger = policy.open_ledger()
        for name in sorted(images.keys() - {other_name}):
            # A ledger records images that its site no longer has, so swapping sources resets no budget.
            charged_images = ledger.get_charged_owners(images[name]).keys()
            shared_images = images[name] & (images.get(other_name, set()) | charged_images)
            if 2 * len(shared_images) > len(images[name]):
                raise _create_shared_images_error(name, other_name)
            if shared_images:
                raise OtoflowError(
                    f"sites {name} and {other_name} have {len(shared_images)} images in common, such as "
                    f"{_find_source_path(site_policies[name], shared_images)}, and both ledgers would "
                    f"charge those patients; remove those patients from the source of site {name}"
                )


def _find_source_path(policy: SitePolicy, images: Set[str]) -> str:
    """Return the location of a file in the site's source that holds one of the stored `images`."""
    file_digests = {
        record.file
        for record in ProvenanceBatch.read_all_records(open_store(policy.store))
        if record.image in images
    }
    source = Source.open(policy.source)
    paths = (path for path in source.paths if compute_sha256(source.files.read(path)) in file_digests)
    return f"{policy.source}/{next(paths, '')}"


def _create_shared_images_error(name: str, other_name: str) -> OtoflowError:
    return OtoflowError(
        f"site {name} has the images of site {other_name}, and a privacy budget belongs to the images, not "
        f"to a name; give them once, as --site {other_name}=SOURCE"
    )


def _is_draft(name: str) -> bool:
    return get_policy_path(name).with_name(_DRAFT_MARKER).exists()


def _resolve_source(address: str) -> str:
    return address if "://" in address else str(Path(os.path.expanduser(address)).resolve())  # noqa: PTH111
