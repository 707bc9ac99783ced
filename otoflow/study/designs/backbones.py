"""Method A's comparison of backbones, with method B's curves, confusion matrices and feature maps."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from otoflow.config.backbones import find_weights_directory
from otoflow.config.recipe import Encoder, Recipe, TrainingStage
from otoflow.data.sources import open_parent_store
from otoflow.data.synthetic import render_ear_image
from otoflow.errors import OtoflowError
from otoflow.images.decode import decode_image
from otoflow.images.limits import MAX_BYTES, UnreadableImageError
from otoflow.images.scrub import scrub_image
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store
from otoflow.study import plots
from otoflow.study.arm_metrics import Arm
from otoflow.study.cohort import StudyCohort
from otoflow.study.designs.design import Design, TrialGrid
from otoflow.study.page import StudySection, StudyTable, create_findings_section, create_overview_table
from otoflow.study.trials import get_study_prefix

PUBLISHED_BACKBONES = (
    *("resnet50", "resnet101", "resnet152", "vgg16", "vgg19", "densenet121", "densenet201"),
    *("mobilenetv2", "efficientnet_b0", "fenet5"),
)


class BackboneDesign(Design):
    NAME: ClassVar[str] = "backbones"
    TITLE: ClassVar[str] = "Backbones"
    RECIPE: ClassVar[str] = (
        "{name: frozen-128, encoder: {image_size: 128, pool: last_stage}, augmentation: {views: 0}}"
    )

    backbones: tuple[str, ...] = ()
    """By default those of both publications, except any that are unavailable."""
    weights: dict[str, str] = Field(default_factory=dict)
    """By backbone, the digest of weights to use instead of the hub's."""
    picture: str | None = None
    """The path or URI of the image whose feature maps are drawn. By default a generated image."""

    @field_validator("backbones")
    @classmethod
    def _validate_backbones(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return _resolve_unique_backbones(names)

    @field_validator("weights")
    @classmethod
    def _validate_weight_digests(cls, raw_weights: dict[str, str]) -> dict[str, str]:
        weights = dict(zip(_resolve_unique_backbones(raw_weights), raw_weights.values(), strict=True))
        for name, weights_digest in weights.items():
            Encoder.from_values({"backbone": name, "weights": weights_digest}, f"the backbones study: {name}")
        return weights

    @model_validator(mode="after")
    def _check_weights_are_used(self) -> Self:
        for name in self.weights:
            if name not in (self.backbones or PUBLISHED_BACKBONES):
                raise ValueError(f"weights: {name} is not among the backbones; name it, or leave it out")
        return self

    def create_grid(self, store: Store, cohort: StudyCohort, recipe: Recipe) -> TrialGrid:
        image_data = self._read_feature_map_image()
        key = f"{get_study_prefix(cohort)}/pictures/{compute_sha256(image_data)}"
        store.write(key, image_data)
        arms = {}
        notes = []
        names = self.backbones or PUBLISHED_BACKBONES
        for name in names:
            try:
                first_trial, *other_trials = self.create_fold_trials(
                    self._adapt_recipe(recipe, name, len(names) == 1)
                )
                arms[name] = (first_trial.replace(picture=key), *other_trials)
            except OtoflowError as error:
                if self.backbones or name in self.weights:
                    raise
                notes.append(f"Left out {name}: {error}.")
        if not arms:
            raise OtoflowError(f"no backbone can be studied. {notes[0]}")
        arm_recipes = {name: trials[0].recipe for name, trials in arms.items()}
        adapted = {
            name: arm_recipe for name, arm_recipe in arm_recipes.items() if arm_recipe.stages != recipe.stages
        }
        if adapted:
            adapted_recipe = next(iter(adapted.values()))
            learning_rate = adapted_recipe.get_learning_rate(adapted_recipe.stages[-1])
            notes.append(
                f"Recipe {recipe.name} trains from scratch. The pretrained backbones ({', '.join(adapted)}) "
                f"train a head first instead, and then every layer at {learning_rate:g}."
            )
        return TrialGrid(arms=arms, notes=tuple(notes))

    def _adapt_recipe(self, recipe: Recipe, name: str, is_only_backbone: bool) -> Recipe:
        """Return `recipe` adapted to the backbone `name`.

        Not every backbone can pool every block, so none does unless `is_only_backbone` is set.
        """
        base_encoder = recipe.encoder
        pool = (
            "every_stage"
            if base_encoder.pools_blocks and not (is_only_backbone and name == base_encoder.backbone)
            else base_encoder.pool
        )
        weights = self.weights.get(name, base_encoder.weights if name == base_encoder.backbone else None)
        encoder = Encoder.from_values(
            dict(base_encoder) | {"backbone": name, "pool": pool, "weights": weights}, name
        )
        if not encoder.pretrained and any(stage.train == "head" for stage in recipe.stages):
            raise OtoflowError(
                f"{name} has no pretrained weights to freeze; it needs a recipe that trains every layer from "
                "the start, such as --recipe method-b"
            )
        if encoder.pretrained:
            find_weights_directory(encoder.backbone, encoder.weights)  # Raises if they are unavailable.
        stages = recipe.stages
        if encoder.pretrained and not base_encoder.pretrained:
            # A learning rate chosen for random weights would destroy pretrained ones.
            stages = (TrainingStage(train="head"), *(stage.replace(learning_rate=None) for stage in stages))
        return Recipe.from_values(dict(recipe) | {"encoder": encoder, "stages": stages}, name)

    def _read_feature_map_image(self) -> bytes:
        """Return the de-identified file of the image whose feature maps are drawn."""
        if self.picture is None:
            return render_ear_image(["tympanic_perforation", "tympanosclerosis"], ear=3)
        directory, name = open_parent_store(self.picture)
        try:
            data = scrub_image(directory.read(name, MAX_BYTES + 1))
            decode_image(data, 32)
        except (OSError, UnreadableImageError) as error:
            raise OtoflowError(f"picture {self.picture}: {getattr(error, 'strerror', error)}") from None
        return data

    def create_sections(
        self, cohort: StudyCohort, grid: TrialGrid, arms: Mapping[str, Arm]
    ) -> list[StudySection]:
        profiles = {name: probe for name, arm in arms.items() if (probe := arm.outcomes[0].probe)}
        primary_metric = next(iter(arms.values())).scorer.primary_metrics[0]
        jaccards = {name: arm.metrics_by_trial["samples_jaccard"] for name, arm in arms.items()}
        fold_table = StudyTable(
            [
                "Backbone",
                *(f"Fold {fold_index + 1}" for fold_index in range(self.folds)),
                "Mean",
                "Deviation",
            ],
            [
                [name, *(f"{value:.3f}" for value in (*values, np.mean(values))), _format_stddev(values)]
                for name, values in jaccards.items()
            ],
        )
        cost_table = StudyTable(
            ["Backbone", "Milliseconds an image", "Weights (millions)", "Graph (MB)"],
            [
                [
                    name,
                    f"{profile.milliseconds:.1f}",
                    f"{profile.weights / 1e6:.1f}",
                    f"{profile.megabytes:.0f}",
                ]
                for name, profile in profiles.items()
            ],
        )
        jaccard_summaries = [
            f"{np.mean(values):.3f} ± {_format_stddev(values)}" for values in jaccards.values()
        ]
        processors = ", ".join(sorted({profile.processor for profile in profiles.values()}))
        image_description = (
            "the given image." if self.picture else "a generated image (--picture sets another)."
        )
        return [
            StudySection(
                "Overall",
                "Every backbone has the same folds and head, and but for any note above the same training.",
                [create_overview_table(arms, "Backbone", {"Jaccard by fold": jaccard_summaries})],
                plots.plot_ranking(arms, primary_metric)
                | plots.plot_metric_against_latency(arms, primary_metric),
            ),
            StudySection(
                "Samples Jaccard by fold", "The deviation is the folds' standard deviation.", [fold_table]
            ),
            StudySection(
                "Cost",
                f"The graph as it is served, on one core ({processors}), without decoding the image.",
                [cost_table],
            ),
            create_findings_section(arms),
            StudySection(
                "Learning curves", plots=plots.plot_per_arm(plots.plot_learning_curves, arms, "loss")
            ),
            StudySection(
                "Confusion matrices",
                "Counts over all folds, shaded by their share of the row's images.",
                plots=plots.plot_per_arm(plots.plot_confusion_matrix, arms, "confusion"),
            ),
            StudySection(
                "Feature maps",
                "The nine channels that vary most at the end of each stage, in the first fold's network, for "
                + image_description,
                strips={name: profile.maps for name, profile in profiles.items()},
            ),
        ]


def resolve_backbone(name: str) -> str:
    """Return the canonical name of the backbone `name`, or raise if it is unknown."""
    return Encoder.from_values({"backbone": name}, "the backbones study").backbone


def _resolve_unique_backbones(raw_names: Iterable[str]) -> tuple[str, ...]:
    """Return the canonical names of `raw_names`, or raise if a backbone is named twice."""
    names = tuple(map(resolve_backbone, raw_names))
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name} is named twice; to compare two sets of weights, run a study of each")
    return names


def _format_stddev(values: list[float]) -> str:
    return f"{np.std(values, ddof=1):.3f}" if len(values) > 1 else "–"
