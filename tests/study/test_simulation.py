from otoflow.config.recipe import Recipe
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.plan import FederationSettings
from otoflow.study import simulation
from otoflow.study.splits import ClientPartition, Fold


def test_a_simulated_client_uses_the_production_request_handler(create_cohort, store, monkeypatch):
    created_sites = {}
    monkeypatch.setattr(simulation, "InProcessTransport", created_sites.update)
    monkeypatch.setattr(simulation, "run_training_rounds", lambda *_: None)
    dataset = Fold(number=0).split_cohort(create_cohort(20))
    clients = ClientPartition(scheme="hospital").partition_samples(dataset, 0)
    plan = simulation.create_plan(dataset, list(clients), Recipe(), FederationSettings(epsilon=None))
    simulation.simulate_federation(store, dataset, clients, plan)
    assert {name: type(site) for name, site in created_sites.items()} == {"north": Site, "south": Site}
