import itertools
import os
import shutil

import pytest

from otoflow.config.recipe import Augmentation, Encoder, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.site_manifest import SiteManifest
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.privacy.ledger_replica import ANCHOR_KEY, ENTRIES_PREFIX
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport

SMALL_RECIPE = Recipe(encoder=Encoder(image_size=64, pool="last_stage"), augmentation=Augmentation(views=1))


def create_policy(directory, name, source, **settings):
    locations = {"source": str(source), "store": str(directory / "store"), "ledger": directory / "ledger.db"}
    return SitePolicy(name=name, **locations, **({"epsilon_budget": 100, "image_capacity": None} | settings))


@pytest.fixture(scope="session")
def recipe():
    return SMALL_RECIPE


@pytest.fixture(scope="session")
def enrolled_directory(sites, tmp_path_factory):
    root = tmp_path_factory.mktemp("enrolled")
    for name, source in sites.items():
        ingest_site(create_policy(root / name, name, source), SMALL_RECIPE)
    return root


@pytest.fixture
def policy(enrolled_directory, sites, tmp_path):
    """A factory: `policy("north", ...)` returns the policy of a new, uncharged copy of the enrolled site."""
    copy_indices = itertools.count()

    def copy_enrolled_site(name="north", source=None, **settings):
        directory = tmp_path / f"site-{next(copy_indices)}"
        shutil.copytree(enrolled_directory / name / "store", directory / "store", copy_function=os.link)
        shutil.copy(enrolled_directory / name / "ledger.db", directory)
        return create_policy(directory, name, source or sites[name], **settings)

    return copy_enrolled_site


@pytest.fixture
def peers(policy):
    """A factory: `peers("abc", ...)` returns the policies of sites with those names that pin each other.

    Each has the images of `north` and a ledger of its own, and by default assumes that all are honest.
    """

    def create_peer(name):
        site_policy = policy().replace(name=name)
        store = open_store(site_policy.store)
        store.delete(ANCHOR_KEY)
        store.delete(ENTRIES_PREFIX)
        site_policy.ledger.unlink()
        units = SiteManifest.read(store).pictures
        site_policy.open_ledger().enrol_units(
            {unit: [sample.image for sample in units[unit]] for unit in units}
        )
        return site_policy

    def create_peers(names, **settings):
        policies = {name: create_peer(name) for name in names}
        peer_keys = {name: site_policy.read_public_key() for name, site_policy in policies.items()}
        settings = {"peer_keys": peer_keys, "min_honest_sites": len(names)} | settings
        return {name: site_policy.replace(**settings) for name, site_policy in policies.items()}

    return create_peers


@pytest.fixture
def policies(policy, sites):
    return {name: policy(name, allow_no_privacy=True) for name in sites}


@pytest.fixture
def transport(policies):
    return InProcessTransport({name: Site(site_policy) for name, site_policy in policies.items()})


@pytest.fixture(scope="session")
def plan():
    """A factory: `plan(rounds=3, ...)` returns a plan for the small recipe at both sites."""

    def create_plan(run="run", recipe=SMALL_RECIPE, sites=("north", "south"), first=None, **settings):
        return Plan.create_training(
            run, sites, recipe, Taxonomy.load(), FederationSettings(**({"rounds": 3} | settings)), first
        )

    return create_plan
