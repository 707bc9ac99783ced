import json

import pytest

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet
from otoflow.data.sources import SourceDeclaration
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.labels.name_resolver import Vocabulary
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.serialization import load_yaml

HISTORY = TrainingHistory(curves={"loss": (0.5, 0.25)})


def test_a_document_round_trips_through_json():
    assert TrainingHistory.from_json(HISTORY.to_json(), "file") == HISTORY


def test_a_newer_version_is_refused_by_name():
    newer = json.loads(HISTORY.to_json()) | {"format_version": 99, "unheard_of": 1}
    with pytest.raises(OtoflowError, match=r"otoflow\.history format version 99.*upgrade"):
        TrainingHistory.from_json(json.dumps(newer).encode(), "file")


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b"\xff", HISTORY.to_json()[:-5], HISTORY.to_json()])
def test_damaged_data_or_another_format_is_refused(data):
    with pytest.raises(OtoflowError, match=r"^file .*otoflow\.dataset"):
        DataSet.from_json(data, "file")


@pytest.mark.parametrize(
    "load, text, key",
    [
        (
            lambda text: SitePolicy.from_yaml(text, "file"),
            "epsilon_budget: 1\nepsilon_budget: 80",
            "epsilon_budget",
        ),
        (lambda text: Recipe.from_yaml(text, "file"), "augmentation:\n  views: 1\n  'views': 2", "views"),
        (lambda text: SourceDeclaration.from_yaml(text, "file"), "mapping: {1: wax, '1': aom}", "1"),
        (Taxonomy.load, "labels: [{id: a, serious: true, serious: false}]", "serious"),
        (lambda text: Vocabulary.from_mapping_text(Taxonomy.load(), text), "Wachs: wax\nWachs: aom", "Wachs"),
    ],
)
def test_repeated_yaml_key_is_an_error(load, text, key):
    with pytest.raises(OtoflowError, match=rf'the key "{key}" is repeated, on lines \d and \d'):
        load(text)


def test_yaml_keys_are_strings_and_a_merged_key_can_be_overridden():
    assert load_yaml("{no: 1, 0: 2, 01: 3, 1: 4}", "file") == {"no": 1, "0": 2, "01": 3, "1": 4}
    assert load_yaml("a: &base {x: 1, y: 2}\nb: {<<: *base, x: 3}", "file")["b"] == {"x": 3, "y": 2}
