"""Method B's comparisons: strategies by partition, clients and rounds, and federated against central."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from otoflow.config.recipe import Recipe
from otoflow.data.dataset import build_target_matrix
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.plan import Strategy
from otoflow.storage.store import Store
from otoflow.study import plots
from otoflow.study.arm_metrics import STUDY_METRIC_NAMES, Arm
from otoflow.study.cohort import StudyCohort
from otoflow.study.designs.design import FederatedDesign, TrialGrid
from otoflow.study.page import (
    StudySection,
    StudyTable,
    TableValue,
    create_findings_section,
    create_overview_table,
)
from otoflow.study.splits import ClientPartition, Scheme
from otoflow.study.trials import StudyTrial

Count = Annotated[int, Field(ge=1, le=1000)]

CENTRAL_ARM = "Central"
LOCAL_ONLY_ARM = "Local only"
STRATEGY_TITLES: dict[Strategy, str] = {
    "fedsgd": "FedSGD",
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "otofl": "OtoFL",
}
SCHEME_TITLES: dict[Scheme, str] = {"iid": "IID", "non-iid": "non-IID", "hospital": "by hospital"}
CLIENT_SWEEP = ((5, 4), (10, 8), (15, 14), (20, 18), (25, 22))
ROUND_SWEEP = (15, 20, 30, 40, 50)


def _get_default_strategies(field_values: dict[str, Any]) -> tuple[Strategy, ...]:
    return ("fedsgd",) if field_values.get("secure_aggregation") else tuple(STRATEGY_TITLES)


class FederationComparisonDesign(FederatedDesign):
    NAME: ClassVar[str] = "federation"
    TITLE: ClassVar[str] = "Federation"
    RESERVED_SETTINGS: ClassVar[dict[str, str]] = FederatedDesign.RESERVED_SETTINGS | {
        "epsilon": "epsilon",
        "strategy": "strategies",
        "active_sites": "active",
    }

    strategies: tuple[Strategy, ...] = Field(default_factory=_get_default_strategies, min_length=1)
    partitions: tuple[Scheme, ...] = ()
    """By default iid and non-iid, and hospital too where there are several."""
    concentration: float = Field(0.5, ge=0.01, le=1000)
    clients: Count = 25
    active: Count | None = None
    """The clients in a round. By default four fifths."""
    rounds: Count = 50
    client_sweep: tuple[tuple[Count, Count], ...] | None = Field(None, max_length=20)
    round_sweep: tuple[Count, ...] | None = Field(None, max_length=20)
    """By default the published ones, as far as `clients` and `rounds`."""
    epsilon: float | None = None

    @model_validator(mode="after")
    def _check_noise_to_share(self) -> Self:
        if self.secure_aggregation and self.epsilon is None:
            raise ValueError("secure_aggregation has no noise to share without privacy; give an epsilon")
        return self

    @model_validator(mode="after")
    def _check_active_clients(self) -> Self:
        for clients, active in ((self.clients, self._active_client_count), *self._client_sweep):
            if active > clients:
                raise ValueError(f"{active} clients cannot be active among {clients}; lower active")
        return self

    @property
    def _active_client_count(self) -> int:
        return self.active or round(0.8 * self.clients)

    @property
    def _client_sweep(self) -> list[tuple[int, int]]:
        published = [pair for pair in CLIENT_SWEEP if pair[0] <= self.clients]
        return published if self.client_sweep is None else list(self.client_sweep)

    @property
    def _round_sweep(self) -> list[int]:
        published = [count for count in ROUND_SWEEP if count <= self.rounds]
        return published if self.round_sweep is None else list(self.round_sweep)

    @property
    def _sweep_configuration(self) -> tuple[Strategy, Scheme]:
        """The strategy and partition of the sweeps: FedProx (method B's best) and non-IID, if studied."""
        strategy: Strategy = "fedprox" if "fedprox" in self.strategies else self.strategies[0]
        is_iid_only = "iid" in self.partitions and "non-iid" not in self.partitions
        return strategy, "iid" if is_iid_only else "non-iid"

    def _get_schemes(self, cohort: StudyCohort) -> list[Scheme]:
        if "hospital" in self.partitions and len(cohort.hospitals) < 2:
            raise OtoflowError("a partition by hospital needs two or more; name each with --site NAME=SOURCE")
        if self.partitions:
            return list(dict.fromkeys(self.partitions))
        return ["iid", "non-iid", "hospital"] if len(cohort.hospitals) > 1 else ["iid", "non-iid"]

    def _create_client_partition(self, scheme: Scheme, count: int) -> ClientPartition:
        return ClientPartition(
            scheme=scheme,
            count=None if scheme == "hospital" else count,
            concentration=self.concentration if scheme == "non-iid" else None,
        )

    def create_grid(self, store: Store, cohort: StudyCohort, recipe: Recipe) -> TrialGrid:
        def create_trials(
            strategy: Strategy, scheme: Scheme, clients: int, active: int, rounds: int
        ) -> tuple[StudyTrial, ...]:
            federation = self.create_federation_settings(
                epsilon=self.epsilon,
                strategy=strategy,
                rounds=rounds,
                active_sites=None if scheme == "hospital" else active,
            )
            return self.create_fold_trials(
                recipe, clients=self._create_client_partition(scheme, clients), federation=federation
            )

        arms = {CENTRAL_ARM: self.create_fold_trials(recipe)}
        for scheme in self._get_schemes(cohort):
            for strategy in self.strategies:
                arms[_format_arm_name(STRATEGY_TITLES[strategy], scheme)] = create_trials(
                    strategy, scheme, self.clients, self._active_client_count, self.rounds
                )
            arms[_format_arm_name(LOCAL_ONLY_ARM, scheme)] = self.create_fold_trials(
                recipe, clients=self._create_client_partition(scheme, self.clients)
            )
        for clients, active in self._client_sweep:
            arms[f"{clients} clients, {active} active"] = create_trials(
                *self._sweep_configuration, clients, active, self.rounds
            )
        for rounds in self._round_sweep:
            arms[f"{rounds} rounds"] = create_trials(
                *self._sweep_configuration, self.clients, self._active_client_count, rounds
            )
        return TrialGrid(arms=arms)

    def create_sections(
        self, cohort: StudyCohort, grid: TrialGrid, arms: Mapping[str, Arm]
    ) -> list[StudySection]:
        central = arms[CENTRAL_ARM]
        schemes = self._get_schemes(cohort)
        primary_metric = central.scorer.primary_metrics[0]
        strategies = [STRATEGY_TITLES[strategy] for strategy in self.strategies]
        main_arms = {CENTRAL_ARM: central} | {
            _format_arm_name(method, scheme): arms[_format_arm_name(method, scheme)]
            for scheme in schemes
            for method in (*strategies, LOCAL_ONLY_ARM)
        }
        differences = [
            None if arm is central else arm.estimate_difference(central, primary_metric)
            for arm in main_arms.values()
        ]
        strategy_table = StudyTable(
            [STUDY_METRIC_NAMES[primary_metric], *(SCHEME_TITLES[scheme] for scheme in schemes)],
            [
                [
                    method,
                    *(
                        arms[_format_arm_name(method, scheme)].overall_metrics.get(primary_metric)
                        for scheme in schemes
                    ),
                ]
                for method in (*strategies, LOCAL_ONLY_ARM)
            ],
        )
        loss_plots = plots.Plot()
        client_plots = plots.Plot()
        for scheme in schemes:
            loss_plots |= plots.plot_round_losses(
                _format_arm_name("Loss", scheme),
                {method: arms[_format_arm_name(method, scheme)] for method in strategies},
            )
            client_plots |= self._plot_label_distribution(
                cohort, grid.arms[_format_arm_name(LOCAL_ONLY_ARM, scheme)][0], scheme
            )
        epsilons = [epsilon for arm in main_arms.values() if (epsilon := arm.outcomes[0].epsilon)]
        columns: dict[str, Sequence[TableValue]] = {
            f"{STUDY_METRIC_NAMES[primary_metric]} less central": differences,
            "Seconds a cell": _create_seconds_column(main_arms),
        }
        return [
            StudySection(
                "Local only, federated and central",
                f"{self.clients} clients, {self._active_client_count} of them in each of "
                f"{self.rounds} rounds, "
                + (f"at ε = {max(epsilons):.3g} for each group" if epsilons else "without privacy")
                + ". By hospital, each hospital is a client and takes part in every round. Local only pools "
                "the predictions of models that each client trained alone, on the same test images. Central "
                "and local training also refit on the validation split and hold findings against normal, "
                "which federated training does not, so that is part of any gap."
                + self.describe_secure_aggregation(),
                [create_overview_table(main_arms, "", columns)],
                plots.plot_ranking(main_arms, primary_metric)
                | plots.plot_ranking(main_arms, central.scorer.primary_metrics[1]),
            ),
            StudySection("Strategy by partition", tables=[strategy_table], plots=loss_plots),
            *self._create_sweep_sections(arms),
            StudySection(
                "The clients",
                "In the first fold. No group is at two clients. IID divides the groups evenly; non-IID "
                f"divides each label by a Dirichlet distribution of concentration {self.concentration:g}.",
                plots=client_plots,
            ),
            create_findings_section(main_arms),
        ]

    def _create_sweep_sections(self, arms: Mapping[str, Arm]) -> list[StudySection]:
        sweeps = {
            "Clients/active": {
                f"{client_count}/{active_count}": arms[f"{client_count} clients, {active_count} active"]
                for client_count, active_count in self._client_sweep
            },
            "Rounds": {str(count): arms[f"{count} rounds"] for count in self._round_sweep},
        }
        sweep_name = _format_arm_name(
            STRATEGY_TITLES[self._sweep_configuration[0]], self._sweep_configuration[1]
        )
        return [
            StudySection(
                f"Sweep: {quantity.lower()}",
                f"{sweep_name}, with a run of its own for each point.",
                [
                    create_overview_table(
                        sweep_arms, quantity, {"Seconds a cell": _create_seconds_column(sweep_arms)}
                    )
                ],
                plots.plot_sweep(f"{sweep_name}, by {quantity.lower()}", sweep_arms, quantity),
            )
            for quantity, sweep_arms in sweeps.items()
            if sweep_arms
        ]

    def _plot_label_distribution(self, cohort: StudyCohort, trial: StudyTrial, scheme: Scheme) -> plots.Plot:
        clients = self._create_client_partition(scheme, self.clients).partition_samples(
            trial.split.split_cohort(cohort), self.seed
        )
        counts = np.array(
            [(build_target_matrix(samples, cohort.labels) == 1).sum(0) for samples in clients.values()]
        )
        return plots.plot_label_distribution(
            _format_arm_name("Clients", scheme), counts, list(map(cohort.get_label_title, cohort.labels))
        )


def _format_arm_name(method: str, scheme: Scheme) -> str:
    return f"{method}, {SCHEME_TITLES[scheme]}"


def _create_seconds_column(arms: Mapping[str, Arm]) -> list[str]:
    return [f"{arm.seconds:.1f}" for arm in arms.values()]
