"""The recipe settings that only central training uses."""

from otoflow.config.recipe import Head, Recipe, TrainingStage, list_presets
from otoflow.federation.protocol.plan import GROUP_NORM_BACKBONES


def find_ignored_settings(recipe: Recipe) -> list[str]:
    """Return the settings that federation ignores and that `recipe` changes.

    A value is unchanged if it is the default, or that of the preset that the recipe is named after.
    """
    stages = [TrainingStage(train=stage.train) for stage in recipe.stages]
    baselines = [
        recipe.replace(head=Head(), stages=stages, precision="auto"),
        recipe.replace(head=Head(l2=0), stages=stages, precision="float32"),  # What federation computes.
        Recipe(encoder=recipe.encoder),
    ]
    if recipe.name in list_presets():
        baselines.append(Recipe.parse(recipe.name))
    accepted_settings: set[tuple[str, object]] = set()
    for baseline in baselines:
        accepted_settings.update(_list_central_settings(baseline).items())
    ignored_names = [
        name
        for name, value in _list_central_settings(recipe).items()
        if (name, value) not in accepted_settings
    ]
    if recipe.encoder.backbone in GROUP_NORM_BACKBONES:
        # Batch normalisation, which is trained only without privacy, uses the last stage's batch size.
        ignored_names = [name for name in ignored_names if name != f"stages[{len(stages) - 1}].batch_size"]
    stage_kinds = [stage.train for stage in stages]
    return ignored_names + [
        f"stages[{index}]" for index, kind in enumerate(stage_kinds) if kind in stage_kinds[:index]
    ]


def _list_central_settings(recipe: Recipe) -> dict[str, object]:
    settings: dict[str, object] = {
        "head.dropout": recipe.head.dropout,
        "head.l2": recipe.head.l2,
        "precision": recipe.precision,
    }
    for index, stage in enumerate(recipe.stages):
        settings |= {f"stages[{index}].{name}": value for name, value in stage if name != "train"}
    return settings
