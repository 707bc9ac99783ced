import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from otoflow.privacy.clipping import BLOCK_SIZE
from otoflow.privacy.masking import InvalidRunKeyError, PairwiseMasker, derive_public_identity

NAMES = ("east", "north", "south", "west")
PINNED_KEYS = {name: derive_public_identity(name.encode()) for name in NAMES}


def create_masker(name, secret=None, reservation_id="reservation", terms="terms"):
    return PairwiseMasker(name, secret or name.encode(), reservation_id, terms, PINNED_KEYS)


def mask_values(values_by_site, contexts=None):
    maskers = {name: create_masker(name) for name in values_by_site}
    run_keys = {name: masker.run_key for name, masker in maskers.items()}
    return {
        name: masker.add_masks(
            values_by_site[name], masker.agree_secrets(run_keys), (contexts or {}).get(name, "context")
        )
        for name, masker in maskers.items()
    }


def is_uniform(values):
    """Return whether each of the eight bytes of `values` passes a chi-squared test."""
    byte_columns = values.view(np.uint8).reshape(-1, 8).T
    return all(stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-4 for column in byte_columns)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sets(st.sampled_from(NAMES), min_size=1), st.sampled_from([(0,), (1,), (2, 3), (BLOCK_SIZE + 1,)]))
def test_masks_cancel_exactly(names, shape):
    rng = np.random.default_rng(0)
    values = {name: rng.integers(2**64, size=shape, dtype=np.uint64) for name in names}
    np.testing.assert_array_equal(sum(mask_values(values).values()), sum(values.values()))


def test_one_message_and_any_incomplete_sum_are_uniform():
    east, north, south, west = mask_values(
        dict.fromkeys(NAMES, np.zeros(BLOCK_SIZE + 4096, np.uint64))
    ).values()
    assert all(map(is_uniform, (east, west, east + north, east + north + south)))
    assert not is_uniform(east + north + south + west)
    assert len(np.unique(east)) == east.size


def test_one_different_context_makes_the_whole_sum_uniform():
    messages = mask_values(dict.fromkeys(NAMES, np.zeros(4096, np.uint64)), {"south": "another model"})
    assert is_uniform(sum(messages.values()))


def test_a_peer_that_copies_a_run_key_does_not_cancel_its_mask():
    masker = create_masker("north")
    secret = masker.agree_secrets({"north": masker.run_key, "east": create_masker("east").run_key})["east"]
    assert is_uniform(masker.add_masks(np.zeros(4096, np.uint64), {"east": secret, "west": secret}, ""))


@pytest.mark.parametrize(
    "changes",
    [
        {"south": create_masker("south", secret=b"operator").run_key},
        {"south": create_masker("south", terms="another plan").run_key},
        {"south": create_masker("west").run_key},
        {"invented": create_masker("invented").run_key},
        {"north": create_masker("north", reservation_id="earlier charge").run_key},
    ],
    ids=["forged", "another plan", "another site", "not pinned", "stale"],
)
def test_an_invalid_run_key_is_rejected_even_after_a_valid_one(changes):
    masker = create_masker("north")
    run_keys = {"north": masker.run_key, "south": create_masker("south").run_key}
    masker.agree_secrets(run_keys)
    with pytest.raises(InvalidRunKeyError):
        masker.agree_secrets(run_keys | changes)
