"""The recipe: the validated configuration of every kind of training."""

import os
import re
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from otoflow.config.backbones import (
    BACKBONES,
    FROM_SCRATCH_BACKBONES,
    PRETRAINED_REPOSITORIES,
    copy_weights_to_cache,
)
from otoflow.errors import OtoflowError
from otoflow.serialization import ImmutableModel, load_yaml

OutputActivation = Literal["sigmoid", "softmax"]
PoolingMode = Literal["centred_blocks", "every_block", "every_stage", "last_stage"]

_BLOCK_POOLING_BACKBONES = ("efficientnet_b0", "convnext_tiny")
_PRESET_DIRECTORY = files("otoflow") / "recipes"
_DIGEST_PATTERN = re.compile("[0-9a-f]{64}")


def _get_default_pool(field_values: dict[str, Any]) -> PoolingMode:
    if field_values.get("backbone") in FROM_SCRATCH_BACKBONES:
        return "last_stage"
    return "centred_blocks" if field_values.get("backbone") in _BLOCK_POOLING_BACKBONES else "every_stage"


class Encoder(ImmutableModel):
    """Configuration of the network that maps pixels to features.

    The field defaults never change: they give an omitted key its meaning, and define the encoder of
    grouping. The default model's encoder is `Recipe.load("default").encoder`.
    """

    backbone: str = "efficientnet_b0"
    image_size: int = Field(224, ge=32, le=1024)
    pool: PoolingMode = Field(default_factory=_get_default_pool)
    """Which feature maps are averaged into the embedding. The last stage's always come last.

    `centred_blocks` is `every_block` with more weight on the centre of the image, where the eardrum is.
    """
    # Disabled settings are not serialised, so that stored fingerprints and cache keys stay valid.
    enhance: bool = Field(False, exclude_if=lambda is_enabled: not is_enabled)
    """Whether the network first reduces noise and normalises brightness and contrast."""
    weights: str | None = Field(None, exclude_if=lambda digest: digest is None)
    """The digest of weights to use instead of the hub's. `Recipe.load` derives it from a directory."""
    stage_count: int | None = Field(None, ge=1, le=3, exclude_if=lambda count: count is None)
    """How many of the backbone's stages are kept; None keeps all. Every backbone has at least four."""

    @property
    def pretrained(self) -> bool:
        return self.backbone in PRETRAINED_REPOSITORIES

    @property
    def pools_blocks(self) -> bool:
        return self.pool in ("centred_blocks", "every_block")

    @field_validator("backbone")
    @classmethod
    def _normalise_backbone(cls, name: str) -> str:
        for backbone in BACKBONES:
            if backbone.replace("_", "") == re.sub("[-_ ]", "", name.lower()):
                return backbone
        raise ValueError(f"choose one of {', '.join(BACKBONES)}")

    @field_validator("weights")
    @classmethod
    def _check_weights_digest(cls, weights: str | None, info: ValidationInfo) -> str | None:
        backbone = info.data.get("backbone")
        if weights is None or backbone is None:
            return None
        if backbone in FROM_SCRATCH_BACKBONES:
            raise ValueError(f"{backbone} is trained from scratch, so it takes no weights")
        if not _DIGEST_PATTERN.fullmatch(weights):
            raise ValueError(
                "give the weights' SHA-256 here; only a recipe on your own machine may name a directory"
            )
        return weights

    @model_validator(mode="after")
    def _check_pool(self) -> Self:
        if self.pools_blocks and self.backbone not in _BLOCK_POOLING_BACKBONES:
            raise ValueError(f"with {self.backbone}, set pool to every_stage or last_stage")
        return self


class Augmentation(ImmutableModel):
    """Each view samples its transformations uniformly, up to these limits in either direction."""

    views: int = Field(2, ge=0, le=64)
    mirror: bool = True
    rotation_degrees: float = Field(30, ge=0, le=180)
    zoom: float = Field(0.15, ge=0, le=0.5)
    contrast: float = Field(0.2, ge=0, le=0.9)
    brightness: float = Field(0.2, ge=0, le=0.9)
    seed: int = Field(0, ge=0, lt=2**31)


class Head(ImmutableModel):
    hidden_units: int = Field(0, ge=0, le=8192)
    dropout: float = Field(0, ge=0, lt=1)
    l2: float = Field(1e-5, ge=0)


class TrainingStage(ImmutableModel):
    train: Literal["head", "all"] = "head"
    epochs: int = Field(20, ge=1, le=10_000)
    learning_rate: float | None = Field(None, gt=0, le=1)
    """If None, `Recipe.get_learning_rate` chooses a default for the layers that are trained."""
    decay: bool = True
    """Whether the learning rate follows a cosine decay to zero."""
    batch_size: int = Field(default_factory=lambda data: 256 if data.get("train") == "head" else 32, ge=1)
    patience: int = Field(8, ge=1)


def _get_default_stages(field_values: dict[str, Any]) -> tuple[TrainingStage, ...]:
    if field_values.get("encoder", Encoder()).pretrained:
        return (TrainingStage(),)
    return (TrainingStage(train="all", epochs=50),)


class Recipe(ImmutableModel):
    name: str = Field("custom", min_length=1, max_length=100)
    encoder: Encoder = Encoder()
    augmentation: Augmentation = Augmentation()
    head: Head = Head()
    output: OutputActivation = "sigmoid"
    stages: tuple[TrainingStage, ...] = Field(
        default_factory=_get_default_stages, min_length=1, max_length=10
    )
    precision: Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"] = "auto"
    """For fine-tuning. `auto` is mixed_float16 on a GPU, and mixed_bfloat16 on a CPU that supports it."""
    seed: int = Field(0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _check_stage_order(self) -> Self:
        stage_kinds = [stage.train for stage in self.stages]
        if "head" in stage_kinds and not self.encoder.pretrained:
            raise ValueError(
                f"stages: {self.encoder.backbone} has no pretrained weights, so a head stage would learn "
                "from random features; write train: all in each stage"
            )
        if "all" in stage_kinds and "head" in stage_kinds[stage_kinds.index("all") :]:
            raise ValueError("stages: a head stage uses the pretrained features, so put it before any of all")
        return self

    @property
    def fine_tunes(self) -> bool:
        return any(stage.train == "all" for stage in self.stages)

    def match_encoder(self, trained_encoder: Encoder) -> Self:
        """Return this recipe, adjusted to continue from a model with `trained_encoder`, of the same backbone.

        It takes that encoder's pooling. The presets `default` and `accurate` also take its input size and
        stage count, which differ between releases.
        """
        if trained_encoder.backbone != self.encoder.backbone:
            return self
        fields = {"pool"}
        if self.name in ("default", "accurate") and self == self.parse(self.name):
            fields |= {"image_size", "stage_count"}
        changes = {field: getattr(trained_encoder, field) for field in fields}
        return self.replace(encoder=self.encoder.replace(**changes))

    def get_learning_rate(self, stage: TrainingStage) -> float:
        """Return the learning rate of `stage`, or the default for the layers that it trains."""
        if stage.train == "all":
            return stage.learning_rate or (1e-5 if self.encoder.pretrained else 1e-3)
        return stage.learning_rate or (1e-3 if self.head.hidden_units else 0.1)

    @classmethod
    def parse(cls, name_or_yaml: str) -> Self:
        """Return the recipe for a preset's name or YAML text, the two forms of a pipeline parameter."""
        if name_or_yaml in list_presets():
            return cls.from_yaml(
                (_PRESET_DIRECTORY / f"{name_or_yaml}.yaml").read_bytes(), f"recipe {name_or_yaml}"
            )
        if ":" not in name_or_yaml:
            raise OtoflowError(
                f'unknown recipe "{name_or_yaml}"; give a YAML recipe or one of {", ".join(list_presets())}'
            )
        return cls.from_yaml(name_or_yaml, "recipe")

    @classmethod
    def load(cls, name_or_file: str) -> Self:
        """Return a local user's recipe, from a preset's name, a YAML file or YAML text.

        Unlike `parse`, this accepts a directory as `encoder.weights`, relative to the file. Once the rest of
        the recipe is valid, the weights are copied into the machine's cache and referenced by their digest.
        """
        if name_or_file in list_presets():
            return cls.parse(name_or_file)
        path = Path(name_or_file)
        if os.path.isfile(path):  # noqa: PTH113 (YAML text may exceed the maximum path length)
            return cls._load_with_local_weights(path.read_bytes(), name_or_file, path.parent)
        if ":" in name_or_file:
            return cls._load_with_local_weights(name_or_file, "recipe", Path())
        return cls.parse(name_or_file)

    @classmethod
    def _load_with_local_weights(cls, text: str | bytes, origin: str, base_directory: Path) -> Self:
        values = load_yaml(text, origin)
        match values:
            case {"encoder": {"weights": str(weights)}} if not _DIGEST_PATTERN.fullmatch(weights):
                encoder = cls.from_values(_replace_weights(values, None), origin).encoder
                if encoder.pretrained:
                    directory = base_directory / os.path.expanduser(weights)  # noqa: PTH111
                    values = _replace_weights(values, copy_weights_to_cache(encoder.backbone, directory))
        return cls.from_values({} if values is None else values, origin)


def _replace_weights(recipe_values: Any, digest: str | None) -> Any:
    return recipe_values | {"encoder": recipe_values["encoder"] | {"weights": digest}}


def list_presets() -> list[str]:
    """Return the names of the built-in recipes, sorted."""
    return sorted(file.name.removesuffix(".yaml") for file in _PRESET_DIRECTORY.iterdir())
