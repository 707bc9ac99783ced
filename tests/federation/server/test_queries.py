"""Statistics runs, with real sites and ledgers in this process. See test_model_export.py for evaluation."""

import numpy as np
import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.site_manifest import SiteManifest
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import Task
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.server.queries import query_statistics
from otoflow.federation.server.site_connection import SiteConnection, StepRequest
from otoflow.federation.statistics.count_statistics import CountEstimate, measure_counts
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport


@pytest.fixture
def create_connection(recipe, store):
    def create_statistics_connection(transport, epsilon):
        settings = FederationSettings(epsilon=epsilon)
        plan = Plan.create_query("statistics", "query", ["north", "south"], recipe, Taxonomy.load(), settings)
        return SiteConnection(plan, transport, store)

    return create_statistics_connection


def count_patients(policy, label):
    units = SiteManifest.read(open_store(policy.store)).pictures.values()
    return sum(any(label in image.present for image in images) for images in units)


def test_statistics_are_charged_once_and_lie_within_their_noise(create_connection, transport, policies):
    statistics = query_statistics(create_connection(transport, 8))
    assert query_statistics(create_connection(transport, 8)) == statistics
    assert [policy.get_budget_status().epsilon_spent for policy in policies.values()] == [8, 8]
    assert statistics.overall.units.value == pytest.approx(120, abs=5 * statistics.overall.units.noise_stddev)
    earwax = statistics.sites["north"].labels["earwax_plug"]
    assert 0 < abs(earwax.value - count_patients(policies["north"], "earwax_plug")) < 5 * earwax.noise_stddev
    assert {"normal", "earwax_plug"} <= set(statistics.detected_labels)


def test_statistics_without_noise_are_exact(create_connection, transport, policies):
    counts = query_statistics(create_connection(transport, None)).sites["south"]
    assert (str(counts.units), counts.labels["normal"].value) == (
        "60",
        count_patients(policies["south"], "normal"),
    )


def test_a_statistics_plan_permits_no_other_step(create_connection, policy):
    connection = create_connection(InProcessTransport({"north": Site(policy("north"))}), 1)
    for task in (Task(step="round", round=1), Task(step="calibration"), Task(step="assessment")):
        assert connection.send_requests({"north": StepRequest(task)}) == {}
        assert connection.refusals == {"north": "bad_request"}


def test_one_unit_moves_the_counts_by_at_most_the_bound():
    for sums in measure_counts(np.ones((40, 19)), np.array([40]), private=True).values():
        assert np.linalg.norm(sums.total) == pytest.approx(sums.clip_norm)


@pytest.mark.parametrize(("value", "expected"), [(50.2, "50 ± 10"), (4, "under 14"), (-7, "under 10")])
def test_a_count_within_its_noise_is_shown_as_an_upper_bound(value, expected):
    assert str(CountEstimate(value=value, noise_stddev=5)) == expected
