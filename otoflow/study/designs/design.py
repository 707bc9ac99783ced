"""The base classes of study designs."""

import operator
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, field_validator, model_validator

from otoflow.config.recipe import Recipe
from otoflow.federation.protocol.plan import FederationSettings
from otoflow.serialization import ImmutableModel
from otoflow.storage.store import Store
from otoflow.study.arm_metrics import Arm
from otoflow.study.cohort import StudyCohort
from otoflow.study.page import StudySection
from otoflow.study.splits import PART_COUNT, Fold
from otoflow.study.trials import StudyTrial

_LIST_FIELDS = ("only", "backbones", "strategies", "partitions", "round_sweep", "epsilons")


class TrialGrid(ImmutableModel):
    """A study's trials, by the name of their arm."""

    arms: dict[str, tuple[StudyTrial, ...]]
    notes: tuple[str, ...] = ()
    """What was omitted or changed, and why."""


class RawDesignSettings(ImmutableModel):
    """The unvalidated contents of a settings file, before the command's options override them."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _check_is_mapping(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError('write each setting as a name and a value, such as "folds: 10"')
        return values


class Design(ImmutableModel):
    """A study's settings, from which it creates its trials and its report."""

    NAME: ClassVar[str]
    TITLE: ClassVar[str]
    RECIPE: ClassVar[str] = "default"

    folds: int = Field(5, ge=1, le=PART_COUNT)
    seed: int = Field(0, ge=0, lt=2**31)
    only: tuple[str, ...] = ()
    """The labels to study, if not all."""

    @field_validator(*_LIST_FIELDS, mode="before", check_fields=False)
    @classmethod
    def _coerce_to_list(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [item.strip() for item in value.split(",")]
        return [value] if isinstance(value, int | float) else value

    @abstractmethod
    def create_grid(self, store: Store, cohort: StudyCohort, recipe: Recipe) -> TrialGrid:
        """Return the trials that compare this design's arms on `cohort`, starting from `recipe`."""
        ...

    @abstractmethod
    def create_sections(
        self, cohort: StudyCohort, grid: TrialGrid, arms: Mapping[str, Arm]
    ) -> list[StudySection]:
        """Return the report's sections. The command prints the first table."""

    def compute_results(self, cohort: StudyCohort, arms: Mapping[str, Arm]) -> dict[str, dict[str, float]]:
        """Return the metrics that are specific to this design, by arm and then by name."""
        return {}

    def create_fold_trials(self, recipe: Recipe, **trial_fields: Any) -> tuple[StudyTrial, ...]:
        """Return one trial of `recipe` per fold, each with the further fields `trial_fields`."""
        return tuple(
            StudyTrial(recipe=recipe, split=Fold(number=number, seed=self.seed), **trial_fields)
            for number in range(self.folds)
        )


class FederatedDesign(Design):
    RESERVED_SETTINGS: ClassVar[dict[str, str]] = {
        "labels": "only",
        "rounds": "rounds",
        "secure_aggregation": "secure_aggregation",
    }
    """The federation settings that the study controls, each mapped to the study's name for it."""

    federation: dict[str, Any] = Field(default_factory=dict)
    """Further settings, as `otoflow federate --settings` takes them."""
    secure_aggregation: bool = Field(False, exclude_if=operator.not_)
    """Whether private runs share their noise. `federation.honest_sites` sets among how many clients."""

    @field_validator("federation")
    @classmethod
    def _reject_reserved_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for key in settings:
            if key in cls.RESERVED_SETTINGS:
                raise ValueError(
                    f"leave {key} out here, and give the study's own setting {cls.RESERVED_SETTINGS[key]}"
                )
        if "quorum" in settings:
            raise ValueError("leave quorum out, since in a study every client must answer")
        return settings

    def create_federation_settings(self, **overrides: Any) -> FederationSettings:
        """Return the validated settings of one run: `federation` updated with `overrides`."""
        values = {"labels": self.only, **self.federation, **overrides}
        if values.get("strategy") == "fedsgd":
            values.pop("local_steps", None)
        if values["epsilon"] is None:
            values.pop("noise_multiplier", None)
            values.pop("honest_sites", None)
        else:
            values["secure_aggregation"] = self.secure_aggregation
        return FederationSettings.from_values(values, f"the {self.NAME} study")

    def describe_secure_aggregation(self) -> str:
        """Return the report's sentence on the assumption behind its ε, or "" without secure aggregation."""
        if not self.secure_aggregation:
            return ""
        honest_count = self.federation.get("honest_sites") or "all"
        return (
            f" Private runs use secure aggregation, so ε assumes that {honest_count} of the sites are honest."
        )
