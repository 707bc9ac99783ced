from dataclasses import replace

import numpy as np
import pytest

from otoflow.config.recipe import Head, Recipe
from otoflow.federation.server.initialization import create_prior_network, transfer_initial_weights
from otoflow.federation.statistics.public_projection import PublicProjection
from otoflow.model.parameters import NetworkParameters


@pytest.mark.parametrize("hidden_units", [0, 5])
def test_a_first_model_keeps_its_logits_and_a_new_label_starts_at_its_prevalence(hidden_units):
    rng, recipe = np.random.default_rng(0), Recipe(head=Head(hidden_units=hidden_units))
    blank_arrays = NetworkParameters.create_untrained(recipe, 60, 2).to_arrays()
    initial_network = NetworkParameters(
        **{name: rng.normal(size=values.shape) for name, values in blank_arrays.items()}
    )
    projection = PublicProjection.from_pairs(*rng.normal(size=(2, 10, 2, 60)))
    basis = (
        None
        if hidden_units
        else projection.extend_basis(initial_network.kernel * initial_network.scale[:, None]).basis
    )

    prior_network = create_prior_network(
        recipe, (np.full(60, 0.3), rng.normal(size=60)), np.array([0.2, 0.5, 0.3])
    )
    network = transfer_initial_weights(prior_network, ["b", "new", "a"], initial_network, ["a", "b"])
    zeroed_network = replace(network, kernel=0 * network.kernel, bias=0 * network.bias)
    embeddings = rng.normal(size=(4, 60))
    logits = zeroed_network.with_weights(network.flatten_weights(basis), basis).compute_logits(embeddings)
    np.testing.assert_allclose(logits[:, [2, 0]], initial_network.compute_logits(embeddings), atol=1e-3)
    np.testing.assert_allclose(logits[:, 1], 0, atol=1e-6)
