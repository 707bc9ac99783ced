"""Accuracy against the privacy budget ε."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from otoflow.config.recipe import Recipe
from otoflow.federation.protocol.plan import Strategy
from otoflow.storage.store import Store
from otoflow.study import plots
from otoflow.study.arm_metrics import STUDY_METRIC_NAMES, Arm
from otoflow.study.cohort import StudyCohort
from otoflow.study.designs.design import FederatedDesign, TrialGrid
from otoflow.study.page import StudySection, TableValue, create_findings_section, create_overview_table
from otoflow.study.splits import ClientPartition
from otoflow.study.trials import StudyTrial

CENTRAL_ARM = "Central"
NO_PRIVACY_ARM = "No privacy"


class PrivacyDesign(FederatedDesign):
    NAME: ClassVar[str] = "privacy"
    TITLE: ClassVar[str] = "Accuracy against privacy"
    RESERVED_SETTINGS: ClassVar[dict[str, str]] = FederatedDesign.RESERVED_SETTINGS | {
        "epsilon": "epsilons",
        "strategy": "strategy",
    }

    epsilons: tuple[float, ...] = Field((1, 2, 3, 5, 8, 16), min_length=1, max_length=20)
    repeats: int = Field(3, ge=1, le=100)
    """Runs of each fold at each ε. The noise is drawn afresh for each, never from the seed."""
    clients: int | None = Field(None, ge=1, le=1000)
    """Sites that share the groups evenly. By default each hospital is a site."""
    strategy: Strategy | None = None
    rounds: int | None = Field(None, ge=1, le=1000)

    def create_grid(self, store: Store, cohort: StudyCohort, recipe: Recipe) -> TrialGrid:
        clients = ClientPartition(scheme="iid" if self.clients else "hospital", count=self.clients)
        overrides = self.model_dump(include={"strategy", "rounds"}, exclude_none=True)

        def create_trials(epsilon: float | None, repeats: int) -> tuple[StudyTrial, ...]:
            trials = self.create_fold_trials(
                recipe,
                clients=clients,
                federation=self.create_federation_settings(**overrides, epsilon=epsilon),
            )
            return tuple(trial.replace(repeat=repeat) for trial in trials for repeat in range(repeats))

        arms = {f"ε = {epsilon:g}": create_trials(epsilon, self.repeats) for epsilon in sorted(self.epsilons)}
        return TrialGrid(
            arms=arms | {NO_PRIVACY_ARM: create_trials(None, 1), CENTRAL_ARM: self.create_fold_trials(recipe)}
        )

    def create_sections(
        self, cohort: StudyCohort, grid: TrialGrid, arms: Mapping[str, Arm]
    ) -> list[StudySection]:
        non_private_arm = arms[NO_PRIVACY_ARM]
        federation = next(iter(grid.arms.values()))[0].federation
        assert federation
        primary_metric = non_private_arm.scorer.primary_metrics[0]
        federated_arms = {name: arm for name, arm in arms.items() if name != CENTRAL_ARM}
        run_epsilons = [arm.outcomes[0].epsilon for arm in arms.values()]
        columns: dict[str, Sequence[TableValue]] = {
            f"{STUDY_METRIC_NAMES[primary_metric]} less no privacy": [
                None if arm is non_private_arm else arm.estimate_difference(non_private_arm, primary_metric)
                for arm in arms.values()
            ],
            "ε of a run": [f"{epsilon:.3g}" if epsilon else None for epsilon in run_epsilons],
        }
        sites = f"{self.clients} equal clients" if self.clients else ", ".join(cohort.hospitals)
        arms_by_epsilon = {name.removeprefix("ε = "): arm for name, arm in federated_arms.items()}
        return [
            StudySection(
                "Accuracy against ε",
                f"Sites: {sites}. Strategy: {federation.strategy}. ε is that of one whole run for one group "
                f"(a patient, or else the frames of one ear), at δ = {federation.delta:g}. Each fold was run "
                f"{self.repeats}× at each ε with fresh noise. The test images are scored exactly, outside "
                "the protocol, and a label that a run's noised counts hid is one that it misses."
                + self.describe_secure_aggregation(),
                [create_overview_table(arms, "", columns)],
                plots.plot_sweep("Accuracy against ε", arms_by_epsilon, "ε")
                | plots.plot_round_losses("Loss, as noised", federated_arms),
            ),
            create_findings_section(arms),
        ]
