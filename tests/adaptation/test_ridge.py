import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from otoflow.adaptation.ridge import L2_PENALTY, RidgeSolver


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(2, 80))
def test_weights_and_held_out_predictions_equal_those_of_refitting_with_scikit_learn(seed, width):
    rng = np.random.default_rng(seed)
    embeddings = rng.normal(3, rng.uniform(0.1, 5, width), (30, width)).astype(np.float32)
    groups, targets = rng.integers(0, 12, 30).astype(str), rng.integers(0, 2, 30).astype(float)
    solver = RidgeSolver(embeddings, groups)
    fit = solver.fit(targets)

    def predict_with_refit(rows):
        return (
            Ridge(L2_PENALTY)
            .fit(solver.inputs[rows], targets[rows], solver.sample_weights[rows])
            .predict(solver.inputs)
        )

    predictions = embeddings @ fit.weights + fit.offset + fit.intercept
    np.testing.assert_allclose(predictions, predict_with_refit(slice(None)), atol=2e-3)
    for group in set(groups):
        expected = predict_with_refit(groups != group)[groups == group]
        np.testing.assert_allclose(fit.held_out[groups == group], expected, atol=2e-3)
