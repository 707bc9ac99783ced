import pytest

from otoflow.config.backbones import BACKBONES
from otoflow.config.recipe import Encoder, Recipe, list_presets
from otoflow.errors import OtoflowError


@pytest.mark.parametrize("name", list_presets())
def test_a_preset_round_trips_through_yaml(name):
    recipe = Recipe.load(name)
    assert recipe.name == name
    assert Recipe.parse(recipe.to_yaml()) == recipe


def test_only_the_default_preset_changes_the_image_size_that_an_omitted_key_means():
    assert Recipe.load("default").encoder == Encoder(image_size=160)
    assert Recipe.parse("name: mine").encoder.model_dump() == {
        "backbone": "efficientnet_b0",
        "image_size": 224,
        "pool": "centred_blocks",
    }


@pytest.mark.parametrize(
    ("preset", "backbone"), [("default", "efficientnet_b0"), ("accurate", "convnext_tiny")]
)
def test_a_preset_continues_from_its_model_of_an_earlier_release(preset, backbone):
    trained_encoder = Encoder(backbone=backbone, image_size=224)
    recipe = Recipe.load(preset)
    assert recipe.match_encoder(trained_encoder).encoder == trained_encoder
    assert recipe.replace(seed=1).match_encoder(trained_encoder).encoder == recipe.encoder
    assert recipe.match_encoder(Encoder(backbone="resnet18")) == recipe


def test_method_a_trains_the_head_and_then_all_layers_at_a_low_learning_rate():
    recipe = Recipe.load("method-a")
    assert (recipe.encoder.backbone, recipe.encoder.image_size) == ("resnet50", 128)
    assert [stage.train for stage in recipe.stages] == ["head", "all"]
    assert recipe.get_learning_rate(recipe.stages[1]) == 1e-5


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_backbone_name_alone_is_a_valid_recipe(backbone):
    recipe = Recipe.parse(f"encoder: {{backbone: {backbone.upper().replace('_', '-')}}}")
    assert recipe.encoder.backbone == backbone
    assert recipe.stages[0].train == ("all" if "fenet" in backbone else "head")


def test_method_bs_private_form_differs_in_its_normalisation_alone():
    non_private, private = Recipe.load("method-b"), Recipe.load("method-b-private")
    assert (non_private.encoder.image_size, non_private.encoder.enhance, non_private.output) == (
        224,
        True,
        "softmax",
    )
    assert private == non_private.replace(
        name=private.name, encoder=non_private.encoder.replace(backbone="fenet5_gn")
    )


def test_disabled_settings_do_not_change_stored_fingerprints():
    encoder = Encoder(backbone="resnet50", pool="last_stage")
    assert encoder.model_dump_json() == '{"backbone":"resnet50","image_size":224,"pool":"last_stage"}'
    assert encoder.replace(enhance=True).compute_fingerprint() != encoder.compute_fingerprint()


def test_an_integer_field_accepts_an_integral_float():
    assert Recipe.parse("stages: [{epochs: 5.0}]").stages[0].epochs == 5


def test_an_exponent_without_a_decimal_point_parses_as_a_float():
    assert Recipe.parse("stages: [{learning_rate: 1e-3}]").stages[0].learning_rate == 0.001


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stages: [{epochs: 5.5}]", r"stages.0.epochs: .*fractional part \(got 5.5\)$"),
        ("stagess: []", "stagess: no such setting"),
        ("encoder: {backbone: resnet51}", "encoder.backbone: choose one of .*resnet50"),
        ("{encoder: {backbone: fenet5}, stages: [{epochs: 3}]}", "random features; write train: all"),
        ("encoder: {backbone: fenet5, weights: ours}", "trained from scratch"),
        ("encoder: {backbone: vgg16, pool: every_block}", "set pool to every_stage"),
        ("stages: [{train: all}, {train: head}]", "put it before"),
        ("stages: [{learning_rate: .nan}]", "learning_rate"),
        ("head: {dropout: [", "not valid YAML"),
        ("defualt", 'unknown recipe "defualt"; .*default'),
    ],
)
def test_an_invalid_recipe_is_rejected_with_the_cause(text, cause):
    with pytest.raises(OtoflowError, match=cause):
        Recipe.parse(text)
