"""A plan fixes every release of a run, and its noise, before the first is made.

The coordinator creates it. Each site recomputes the cost from the plan's noise multipliers and adds exactly
that noise, so the charge always matches the mechanism.
"""

import math
import operator
import unicodedata
from collections.abc import Collection, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.model.spec import ModelSpec
from otoflow.privacy import accounting
from otoflow.serialization import ImmutableModel, VersionedDocument

Strategy = Literal["fedsgd", "fedavg", "fedprox", "otofl"]
Phase = Literal["head", "whole", "batches", "frozen_batches"]
"""What a round trains: the head, or all layers per patient or per batch (live or frozen statistics)."""
RunKind = Literal["training", "statistics", "evaluation"]
NoiseMultiplier = Annotated[float, Field(ge=0, le=1e9)]

# Each statistic's share of a run's cost. Test units are disjoint from the other units, so each of the two
# tables may sum to 1. The remainder of `TRAINING_SHARES` is spent on the rounds.
TRAINING_SHARES = {"units": 0.01, "labels": 0.05, "features": 0.04, "calibration": 0.04, "reference": 0.05}
TEST_SHARES = {"agreement": 0.15, "outcomes": 0.35, "scores": 0.15, "comparison": 0.35}
SHARES_BY_KIND: dict[RunKind, dict[str, float]] = {
    "training": TRAINING_SHARES | TEST_SHARES,
    "statistics": {"units": 0.2, "labels": 0.8},
    "evaluation": {"agreement": 0.15, "outcomes": 0.6, "scores": 0.25},
}
STEPS_BY_KIND: dict[RunKind, tuple[str, ...]] = {
    "training": ("census", "round", "calibration", "assessment"),
    "statistics": ("census",),
    "evaluation": ("assessment",),
}
"""The steps that release data."""
STATISTICS_BY_STEP = {
    "census": {"units", "labels", "features"},
    "calibration": {"calibration"},
    "assessment": {"reference", *TEST_SHARES},
}
RUN_NAME_PATTERN = r"^\w[\w.-]*$"
APPROVAL_TIMEOUT = 7 * 86_400
MIN_TRIMMED_MEAN_SITES = 5
GROUP_NORM_BACKBONES = {"fenet5": "fenet5_gn"}
"""Maps each backbone that trains batch normalisation to the variant that a private run trains instead."""


class FederationSettings(ImmutableModel):
    """The user's settings for a federated run."""

    epsilon: float | None = Field(8, ge=0.05, le=1000)
    """None trains without privacy, which only a site's own policy can allow."""
    delta: float = Field(1e-5, ge=1e-8, le=1e-2)
    strategy: Strategy = "fedsgd"
    rounds: int | None = Field(None, ge=1, le=10_000)
    local_steps: int | None = Field(None, ge=1, le=10_000)
    learning_rate: float | None = Field(None, gt=0, le=1e4)
    """The step size along the mean clipped gradient, divided by `clip`. By default derived from the noise."""
    proximal: float = Field(0.1, ge=0, le=0.3)
    """The fraction of its distance from the global model by which each step moves a local model back."""
    clip: float = Field(1.4, ge=0.01, le=1e3)
    sample_rate: float = Field(1, ge=1e-3, le=1)
    noise_decay: float = Field(1, ge=0.5, le=1)
    """The factor by which the noise's variance shrinks each round."""
    noise_multiplier: float | None = Field(None, ge=0.05, le=1e4)
    """The first round's noise, given instead of calibrated. `epsilon` is then only a ceiling."""
    labels: tuple[str, ...] = ()
    """The labels to train. By default, those whose noised counts are significant."""
    active_sites: int | None = Field(None, ge=1)
    quorum: int | None = Field(None, ge=1)
    timeout: float = Field(600, gt=0, le=7 * 86_400)
    public_first_model: bool = False
    """Declares that a first model trained without privacy saw no patient of any site."""
    approval_timeout: float = Field(
        APPROVAL_TIMEOUT, ge=0, exclude_if=lambda seconds: seconds == APPROVAL_TIMEOUT
    )
    """Seconds to wait for the sites' administrators to approve the run."""
    secure_aggregation: bool = Field(False, exclude_if=operator.not_)
    """Whether the sites mask their sums and share the noise, which each site's policy must allow."""
    honest_sites: int | None = Field(None, ge=2, exclude_if=operator.not_)
    """The most sites that are assumed honest. By default, as many as every site's policy assumes."""
    aggregation: Literal["mean", "trimmed_mean"] = Field("mean", exclude_if=lambda name: name == "mean")
    max_weight_ratio: float | None = Field(None, ge=1, exclude_if=operator.not_)
    """Without masking, the largest ratio of a site's size to the median of the others' that is counted.

    By default only the largest site is capped; see `strategies.compute_cap_factors`."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.strategy == "fedsgd" and self.local_steps not in (None, 1):
            raise ValueError("fedsgd takes one step a round; leave local_steps out, or choose fedavg")
        if self.epsilon is None and self.noise_multiplier:
            raise ValueError("noise_multiplier needs an epsilon as its ceiling")
        return self

    @model_validator(mode="after")
    def _check_secure_aggregation(self) -> Self:
        if not self.secure_aggregation:
            if self.honest_sites:
                raise ValueError("honest_sites needs secure_aggregation")
        elif self.epsilon is None:
            raise ValueError("secure_aggregation has no noise to share without privacy; give an epsilon")
        elif self.strategy == "otofl" or self.aggregation != "mean" or self.max_weight_ratio:
            raise ValueError(
                "secure_aggregation hides each site's update, so it allows neither otofl, trimmed_mean nor "
                "max_weight_ratio"
            )
        elif self.steps > 1:
            # A second local step would start from a gradient that has only the site's share of the noise.
            raise ValueError("secure_aggregation protects one local step a round; choose the strategy fedsgd")
        return self

    @property
    def steps(self) -> int:
        return self.local_steps or (1 if self.strategy == "fedsgd" else 3)


class Plan(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.plan"
    VERSION: ClassVar[int] = 1

    run: str = Field(pattern=RUN_NAME_PATTERN, max_length=100)
    sites: tuple[str, ...] = Field(min_length=1, max_length=1000)
    recipe: Recipe
    taxonomy: Taxonomy
    federation: FederationSettings
    round_noise: tuple[NoiseMultiplier, ...] = Field(max_length=10_000)
    statistic_noise: dict[str, NoiseMultiplier]
    inherited_cost: float = Field(0, ge=0)
    """The cost of the private model that the run starts from. The sites charged it when that was trained."""
    tuned_start: bool = Field(False, exclude_if=lambda tuned: not tuned)
    """Whether that model, private or not, has a fine-tuned encoder."""
    kind: RunKind = Field("training", exclude_if=lambda kind: kind == "training")
    new_cohorts_only: bool = Field(False, exclude_if=lambda enabled: not enabled)
    """Whether the sites use only cohorts that no training run has used, so `inherited_cost` does not add."""
    requester: str = Field("", max_length=200, exclude_if=lambda text: not text)
    purpose: str = Field("", max_length=500, exclude_if=lambda text: not text)
    """`requester` and `purpose` are recorded in each site's ledger. They are not part of `terms`."""

    @field_validator("requester", "purpose")
    @classmethod
    def _check_printable(cls, text: str) -> str:
        text = " ".join(text.split())
        if any(unicodedata.category(character) == "Cc" for character in text):
            raise ValueError("remove the control characters")
        return text

    @model_validator(mode="after")
    def _check_noise_covers_releases(self) -> Self:
        if self.statistic_noise.keys() != SHARES_BY_KIND[self.kind].keys():
            raise ValueError(f"statistic_noise must have the keys {', '.join(SHARES_BY_KIND[self.kind])}")
        if bool(self.round_noise) != (self.kind == "training"):
            raise ValueError("round_noise must be non-empty if and only if kind is training")
        multipliers = (*self.round_noise, *self.statistic_noise.values())
        if any(0 < multiplier < 1e-3 for multiplier in multipliers):
            raise ValueError("a noise multiplier is below 0.001; raise noise_decay or use fewer rounds")
        has_noise = any(multipliers)
        if self.round_noise and has_noise and _mixes_patients(self.recipe):
            raise ValueError("batch normalisation mixes patients, so it cannot be trained with privacy")
        if self.federation.secure_aggregation and not (self.private and self.kind == "training"):
            raise ValueError(
                "secure_aggregation is for private training; the per-site figures of other runs need each "
                "site's full noise"
            )
        return self

    @classmethod
    def create_training(
        cls,
        run: str,
        sites: Sequence[str],
        recipe: Recipe,
        taxonomy: Taxonomy,
        federation: FederationSettings,
        initial_spec: ModelSpec | None = None,
        new_cohorts_only: bool = False,
    ) -> Self:
        """Return a training plan whose noise is calibrated to `federation.epsilon`.

        The cost of `initial_spec` is deducted, unless `new_cohorts_only` is set. That is set
        automatically if the deduction would leave under 1% of the cost.
        """
        _check_sites(sites, federation)
        recipe = adapt_recipe_for_privacy(recipe, federation)
        if initial_spec:
            recipe = recipe.match_encoder(initial_spec.recipe.encoder)
        labels = dict.fromkeys(taxonomy.resolve_label(name, "labels") for name in federation.labels)
        initial_model_cost = compute_inherited_cost(initial_spec, recipe, federation) if initial_spec else 0
        default_step_count = 60 if federation.epsilon is None else 30
        round_count = federation.rounds or max(10, default_step_count // federation.steps)
        round_noise = (0.0,) * round_count
        cost = math.inf
        if federation.epsilon is not None:
            max_cost = accounting.compute_mu_squared(federation.epsilon, federation.delta)
            new_cohorts_only |= initial_model_cost > 0.99 * max_cost
            if not new_cohorts_only:
                max_cost -= initial_model_cost
            round_noise, cost = _calibrate_round_noise(federation, round_count, max_cost)
        fields = {
            "run": run,
            "sites": sites,
            "recipe": recipe,
            "taxonomy": taxonomy,
            "federation": federation.replace(labels=tuple(labels)),
            "round_noise": round_noise,
            "statistic_noise": _compute_statistic_noise("training", cost),
            "inherited_cost": initial_model_cost,
            "tuned_start": initial_spec is not None and initial_spec.recipe.fine_tunes,
            "new_cohorts_only": new_cohorts_only,
        }
        return cls.from_values(fields, "plan")

    @classmethod
    def create_query(
        cls,
        kind: RunKind,
        run: str,
        sites: Sequence[str],
        recipe: Recipe,
        taxonomy: Taxonomy,
        federation: FederationSettings,
    ) -> Self:
        """Return the plan of a statistics or evaluation run, which has one release and no rounds."""
        _check_sites(sites, federation)
        cost = accounting.compute_mu_squared(federation.epsilon or math.inf, federation.delta)
        fields = {
            "run": run,
            "sites": sites,
            "recipe": recipe,
            "taxonomy": taxonomy,
            "federation": federation,
            "round_noise": (),
            "statistic_noise": _compute_statistic_noise(kind, cost),
            "kind": kind,
        }
        return cls.from_values(fields, "plan")

    def get_terms(self) -> Self:
        """Return the plan without the coordinator-only settings, which may change when a run is resumed."""
        federation = self.federation.replace(
            quorum=None, timeout=FederationSettings().timeout, approval_timeout=APPROVAL_TIMEOUT
        )
        return self.replace(federation=federation, requester="", purpose="")

    @property
    def rounds(self) -> int:
        return len(self.round_noise)

    @property
    def starts_with_head(self) -> bool:
        """Whether the run starts with a head on the pretrained encoder's features."""
        return self.recipe.encoder.pretrained and not self.tuned_start

    @property
    def head_rounds(self) -> int:
        """The number of head-only rounds. A fine-tuning recipe trains all layers in the second half."""
        return self.starts_with_head * (self.rounds // 2 if self.recipe.fine_tunes else self.rounds)

    def get_phase(self, round_number: int) -> Phase:
        """Return the phase of round `round_number`, counted from 1."""
        if round_number <= self.head_rounds:
            return "head"
        if not _mixes_patients(self.recipe):
            return "whole"
        return "batches" if 2 * round_number <= self.rounds + 1 else "frozen_batches"

    @property
    def active_sites(self) -> int:
        return self.federation.active_sites or len(self.sites)

    @property
    def quorum(self) -> int:
        return self.federation.quorum or math.ceil(self.active_sites / 2)

    @property
    def private(self) -> bool:
        return 0 not in (*self.round_noise, *self.statistic_noise.values())

    @property
    def cost(self) -> float:
        """The cost that each site charges, whether or not it is sampled for every round."""
        return self._compute_cost(self.round_noise, self.statistic_noise)

    def compute_released_cost(self, released_steps: Collection[str]) -> float:
        """Return the cost of `released_steps`, given as `Task.name` values. It is at most `cost`."""
        statistics = {name for step in released_steps for name in STATISTICS_BY_STEP.get(step, ())}
        numbered_noise = enumerate(self.round_noise, 1)
        round_noise = tuple(
            noise for round_number, noise in numbered_noise if f"round-{round_number}" in released_steps
        )
        if round_noise and self.federation.sample_rate < 1:
            # The cost of sampled steps is proven only for a number of rounds that is fixed in advance.
            round_noise = self.round_noise
        return min(self._compute_cost(round_noise, statistics), self.cost)

    @property
    def epsilon(self) -> float:
        """The finished model's ε at the federation's δ, and infinite without privacy."""
        return self.compute_model_epsilon(self.cost, self.inherited_cost)

    def compute_epsilon_after(self, round_count: int) -> float:
        """Return the ε of the releases up to round `round_count`, or an upper bound if units are sampled."""
        if self.federation.sample_rate < 1:  # Each value recomposes all rounds, so only ten are computed.
            stride = math.ceil(self.rounds / 10)
            round_count = math.ceil(round_count / stride) * stride
        cost = self._compute_cost(self.round_noise[:round_count], STATISTICS_BY_STEP["census"])
        return self.compute_model_epsilon(cost, self.inherited_cost)

    def compute_model_epsilon(self, cost: float, inherited_cost: float) -> float:
        """Return the model's ε, if this run has `cost` and the first model has `inherited_cost`."""
        total = max(cost, inherited_cost) if self.new_cohorts_only else cost + inherited_cost
        return round(accounting.compute_epsilon(total, self.federation.delta), 6)

    def compute_fallback_factor(self, honest_count: int) -> float:
        """Return the most by which the cost of any steps grows with 1 / `honest_count` of the noise variance.

        It is `honest_count`, or more if units are sampled.
        """
        full_cost, share_cost = (
            plan._compute_cost(plan.round_noise, ()) for plan in (self, self.scale_noise(honest_count**-0.5))
        )
        return max(honest_count, share_cost / full_cost)

    def scale_noise(self, factor: float) -> Self:
        """Return the plan with every noise multiplier multiplied by `factor`."""
        round_noise = tuple(factor * multiplier for multiplier in self.round_noise)
        statistic_noise = {name: factor * multiplier for name, multiplier in self.statistic_noise.items()}
        return self.model_copy(update={"round_noise": round_noise, "statistic_noise": statistic_noise})

    def _compute_cost(self, round_noise: tuple[float, ...], statistics: Collection[str]) -> float:
        """Return the larger of the training units' and the test units' costs, since they are disjoint."""

        def sum_costs(shares: Collection[str]) -> float:
            names = self.statistic_noise.keys() & set(statistics) & set(shares)
            return accounting.compute_training_cost(
                tuple(self.statistic_noise[name] for name in sorted(names))
            )

        step_count = self.federation.steps
        sample_rate = self.federation.sample_rate
        training_cost = sum_costs(TRAINING_SHARES) + accounting.compute_training_cost(
            round_noise, step_count, sample_rate
        )
        return max(training_cost, sum_costs(TEST_SHARES))


def count_honest_participants(participant_count: int, site_count: int, honest_count: int) -> int:
    """Return the fewest honest sites among `participant_count` of `site_count`, if `honest_count` are.

    It is at least 1, since a site relies on itself.
    """
    return max(1, participant_count - (site_count - honest_count))


def _compute_statistic_noise(kind: RunKind, cost: float) -> dict[str, float]:
    """Return each statistic's noise multiplier, which is 0 if `cost` is infinite."""
    return {
        name: (share * cost * accounting.BUDGET_MARGIN) ** -0.5
        for name, share in SHARES_BY_KIND[kind].items()
    }


def adapt_recipe_for_privacy(recipe: Recipe, federation: FederationSettings) -> Recipe:
    """Return `recipe`, with group normalisation in place of batch normalisation if the run is private."""
    if federation.epsilon is None or not _mixes_patients(recipe):
        return recipe
    return recipe.replace(
        encoder=recipe.encoder.replace(backbone=GROUP_NORM_BACKBONES[recipe.encoder.backbone])
    )


def _mixes_patients(recipe: Recipe) -> bool:
    return recipe.encoder.backbone in GROUP_NORM_BACKBONES


def _calibrate_round_noise(
    federation: FederationSettings, round_count: int, max_cost: float
) -> tuple[tuple[float, ...], float]:
    """Return each round's noise multiplier, and the whole run's cost, which is at most `max_cost`."""
    round_cost_share = 1 - sum(TRAINING_SHARES.values())
    step_count = federation.steps
    sample_rate = federation.sample_rate
    decay = federation.noise_decay
    if decay**round_count < 1e-8:
        raise OtoflowError(f"a noise_decay of {decay} leaves no noise after {round_count} rounds; raise it")
    if federation.noise_multiplier is None:
        return accounting.calibrate_noise_multipliers(
            max_cost * round_cost_share, round_count, step_count, sample_rate, decay
        ), max_cost
    noise = accounting.create_noise_schedule(federation.noise_multiplier, decay, round_count)
    cost = accounting.compute_training_cost(noise, step_count, sample_rate) / round_cost_share
    if cost > max_cost:
        raise OtoflowError(
            f"a noise_multiplier of {federation.noise_multiplier:g} gives this run ε = "
            f"{accounting.compute_epsilon(cost, federation.delta):.3g}, more than epsilon "
            f"{federation.epsilon:g} "
            "leaves for it; raise either, or leave noise_multiplier out to have it calibrated"
        )
    return noise, cost


def _check_sites(sites: Sequence[str], federation: FederationSettings) -> None:
    if len(set(sites)) < len(sites):
        raise OtoflowError(f"two sites have the same name among {', '.join(sites)}; give each its own")
    active_site_count = federation.active_sites or len(sites)
    if active_site_count > len(sites):
        raise OtoflowError(
            f"active_sites is {active_site_count}, but the run has {len(sites)} sites; lower it"
        )
    if (federation.quorum or 0) > active_site_count:
        raise OtoflowError(
            f"the quorum is {federation.quorum}, but a round asks {active_site_count} sites; lower it"
        )
    if federation.aggregation == "trimmed_mean" and active_site_count < MIN_TRIMMED_MEAN_SITES:
        raise OtoflowError(
            f"trimmed_mean needs {MIN_TRIMMED_MEAN_SITES} sites in a round, not {active_site_count}; leave "
            "aggregation out"
        )
    honest_count = federation.honest_sites or len(sites)
    if honest_count > len(sites):
        raise OtoflowError(f"honest_sites is {honest_count}, but the run has {len(sites)} sites; lower it")
    if (
        federation.secure_aggregation
        and count_honest_participants(active_site_count, len(sites), honest_count) < 2
    ):
        raise OtoflowError(
            "secure_aggregation gains nothing unless every round has two honest sites, but a round asks "
            f"{active_site_count} of {len(sites)} sites, of which {honest_count} are assumed honest; add "
            "sites, raise active_sites or honest_sites, or leave it out"
        )


def compute_inherited_cost(initial_spec: ModelSpec, recipe: Recipe, federation: FederationSettings) -> float:
    """Return the privacy cost of the initial model `initial_spec`. Raise if the run cannot start from it."""

    def get_architecture(model_recipe: Recipe) -> object:
        return model_recipe.encoder, model_recipe.head.hidden_units, model_recipe.output

    if (
        get_architecture(initial_spec.recipe) != get_architecture(recipe)
        or initial_spec.recipe.fine_tunes > recipe.fine_tunes
    ):
        raise OtoflowError(
            f"the first model must have the run's encoder ({recipe.encoder.backbone} at "
            f"{recipe.encoder.image_size} pixels), hidden units and output, and be fine-tuned only if the "
            "run is; train it with such a recipe"
        )
    if federation.epsilon is None:
        return 0
    if initial_spec.privacy is None:
        if not federation.public_first_model:
            raise OtoflowError(
                "the first model was trained without privacy, so nothing built on it has an ε; if it saw no "
                "patient of any site, say so with public_first_model"
            )
        return 0
    return accounting.compute_mu_squared(initial_spec.privacy.epsilon, initial_spec.privacy.delta)
