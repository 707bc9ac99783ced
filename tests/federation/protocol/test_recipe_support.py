import pytest

from otoflow.config.recipe import Recipe, list_presets
from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.plan import FederationSettings
from otoflow.federation.protocol.recipe_support import find_ignored_settings
from otoflow.operations.federated_run import create_plan


@pytest.mark.parametrize(
    "text",
    [
        *list_presets(),
        "encoder: {backbone: fenet5}",
        "head: {l2: 0}",
        "stages: [{train: head}, {train: all}]",
    ],
)
def test_presets_and_settings_that_federation_follows_are_accepted(text):
    assert find_ignored_settings(Recipe.parse(text)) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("stages: [{epochs: 3, learning_rate: 0.01}]", ["stages[0].epochs", "stages[0].learning_rate"]),
        ("head: {dropout: 0.5, l2: 0.1}", ["head.dropout", "head.l2"]),
        ("{name: method-a, head: {dropout: 0.2}}", ["head.dropout"]),
        ("precision: mixed_float16", ["precision"]),
        ("stages: [{train: head}, {train: head}]", ["stages[1]"]),
        ("{encoder: {backbone: fenet5_gn}, stages: [{train: all, batch_size: 8}]}", ["stages[0].batch_size"]),
        ("{encoder: {backbone: fenet5}, stages: [{train: all, batch_size: 8}]}", []),
    ],
)
def test_each_ignored_setting_is_named(text, expected):
    assert find_ignored_settings(Recipe.parse(text)) == expected


def test_a_run_with_an_ignored_setting_is_refused(home):
    with pytest.raises(OtoflowError, match=r"ignores the recipe's head\.dropout.*--settings"):
        create_plan(["north"], Recipe.parse("head: {dropout: 0.5}"), Taxonomy.load(), FederationSettings())
