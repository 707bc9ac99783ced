"""One federated round: send the global model, aggregate the noised updates, and save the checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from otoflow.federation.protocol.messages import Task, select_by_key_prefix
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.protocol.policy import BudgetStatus
from otoflow.federation.server import strategies
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.federation.server.site_connection import SiteConnection, StepRequest
from otoflow.federation.server.updates import collect_masked_update, collect_site_updates
from otoflow.privacy.clipping import LOSS_WEIGHT, Array

MOMENT_DECAY = 0.7
"""The factor by which batch normalisation's accumulated moments decay each round, as the weights change."""


@dataclass(frozen=True)
class RoundResult:
    number: int
    round_count: int
    epsilon: float
    """The ε of the run's releases so far, which is infinite without privacy."""
    sites: tuple[str, ...]
    absent_sites: tuple[str, ...]
    """The sampled sites that gave no valid reply."""
    metrics: Mapping[str, float]
    budget_statuses: Mapping[str, BudgetStatus]


def run_round(
    checkpoint: FederatedCheckpoint, connection: SiteConnection, census_request: StepRequest
) -> RoundResult:
    """Run the next round, save `checkpoint`, and return the round's result."""
    plan = checkpoint.plan
    round_number = checkpoint.metadata.rounds + 1
    phase = plan.get_phase(round_number)
    trains_all_layers = phase != "head"
    basis = None if trains_all_layers or plan.recipe.head.hidden_units else connection.basis
    first_round, last_round = (
        (plan.head_rounds + 1, plan.rounds) if trains_all_layers else (1, plan.head_rounds)
    )
    if round_number == first_round:
        _begin_phase(checkpoint, trains_all_layers, basis)
    network = checkpoint.network
    optimiser_state = select_by_key_prefix("optimiser", checkpoint.arrays)
    arrays = {"weights": optimiser_state["weights"], "scale": network.scale, "offset": network.offset}
    shapes = {"update": optimiser_state["weights"].shape, "tallies": (1,)}
    if network.statistics is not None and phase == "batches":
        shapes["tallies"] = (2 + network.statistics.size,)
    elif network.statistics is not None:
        arrays["statistics"] = network.statistics

    basis_digest = None if basis is None else census_request.task.basis
    task = Task(step="round", round=round_number, labels=checkpoint.metadata.labels, basis=basis_digest)
    request = StepRequest(task, arrays, shapes)
    if checkpoint.metadata.masking:
        update = collect_masked_update(checkpoint, connection, request, checkpoint.metadata.masking)
    else:
        update = collect_site_updates(checkpoint, connection, request, census_request)

    if phase == "batches" and update.tallies is not None:
        optimiser_state["moments"] = MOMENT_DECAY * optimiser_state.get("moments", 0) + update.tallies[:-1]
        if optimiser_state["moments"][0] > 0:
            network = replace(network, statistics=_pool_batch_statistics(optimiser_state["moments"]))
    step = update.step
    momentum = strategies.get_server_momentum(plan)
    if momentum:
        step = momentum * optimiser_state.get("velocity", 0) + step
        optimiser_state["velocity"] = step
    optimiser_state["weights"] = optimiser_state["weights"] - step
    averaged_round_count = math.ceil(strategies.AVERAGED_SHARE * (last_round - first_round + 1))
    if round_number > last_round - averaged_round_count:
        optimiser_state["average"] = (
            optimiser_state.get("average", 0) + optimiser_state["weights"] / averaged_round_count
        )
    if round_number == last_round:
        network = network.with_weights(optimiser_state["average"], basis)
        optimiser_state = {}
    checkpoint.set_arrays("network", network.to_arrays())
    checkpoint.set_arrays("optimiser", optimiser_state)

    losses = checkpoint.metadata.curves.get("loss", ())
    if update.tallies is None:  # The round measured nothing, so the previous estimate stands.
        loss = losses[-1] if losses else 1.0
    else:
        loss = _compute_mean_loss(plan, float(update.tallies[-1]), update.unit_count)
    profiles = checkpoint.metadata.profiles | connection.profiles
    checkpoint.save(rounds=round_number, curves={"loss": (*losses, loss)}, profiles=profiles)
    return RoundResult(
        number=round_number,
        round_count=plan.rounds,
        epsilon=plan.compute_epsilon_after(round_number),
        sites=update.replying_sites,
        absent_sites=update.absent_sites,
        metrics={"loss": loss},
        budget_statuses={site: profile.standing for site, profile in checkpoint.metadata.profiles.items()},
    )


def _begin_phase(checkpoint: FederatedCheckpoint, trains_all_layers: bool, basis: Array | None) -> None:
    network = checkpoint.network
    if trains_all_layers and network.encoder is None:
        from otoflow.networks.keras_conversion import build_keras_encoder, get_encoder_arrays

        network = replace(network, **get_encoder_arrays(build_keras_encoder(checkpoint.plan.recipe, network)))
        checkpoint.set_arrays("network", network.to_arrays())
    checkpoint.set_arrays("optimiser", {"weights": network.flatten_weights(basis)})


def _pool_batch_statistics(moments: Array) -> Array:
    """Return pooled means and variances [2, channels], from an image count and the summed moments."""
    means, squares = moments[1:].reshape(2, -1) / moments[0]
    return np.stack([means, np.maximum(squares - means**2, 0)])


def _compute_mean_loss(plan: Plan, loss_tally: float, unit_count: float) -> float:
    """Return the noised mean loss per unit, in which each unit's loss is capped at 2."""
    settings = plan.federation
    total = loss_tally / (LOSS_WEIGHT * settings.clip)
    return float(np.clip(1 + total / (unit_count * settings.sample_rate * settings.steps), 0, 2))
