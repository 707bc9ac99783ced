import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError

BUILT_IN_TAXONOMY = Taxonomy.load()


def test_the_built_in_taxonomy_has_nineteen_labels_and_marks_serious_ones():
    assert len(BUILT_IN_TAXONOMY.ids) == 19
    assert BUILT_IN_TAXONOMY["cholesteatoma"].serious
    assert not BUILT_IN_TAXONOMY["normal"].serious


@pytest.mark.parametrize(
    ("name", "label"),
    [
        (" EAR-WAX ", "earwax_plug"),
        ("Myringosclerosis", "tympanosclerosis"),
        ("Chornic", "chronic_otitis_media"),
        ("Acute Middle Otitis", "acute_otitis_media"),
    ],
)
def test_synonyms_resolve_regardless_of_case_and_separators(name, label):
    assert BUILT_IN_TAXONOMY.resolve_label(name, "here") == label


def test_a_misspelling_is_suggested_but_not_accepted():
    with pytest.raises(
        OtoflowError, match='row 14: unknown label "Cholestatoma"; did you mean "Cholesteatoma"'
    ):
        BUILT_IN_TAXONOMY.resolve_label("Cholestatoma", "row 14")


@pytest.mark.parametrize("text", ["labels: [{id: a}, {id: a}]", "labels: [{id: a}, {id: b, synonyms: [A]}]"])
def test_one_name_cannot_mean_two_labels(text):
    with pytest.raises(OtoflowError, match="names both"):
        Taxonomy.load(text)
