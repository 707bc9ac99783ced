"""A federated run from the coordinator's side: check, census, rounds, calibration and assessment.

It reads no image. Each request is a function of the checkpoint alone, so after a crash the same request is
sent again, and a site that had already answered it repeats its reply.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from otoflow import progress
from otoflow.data.site_manifest import Unit
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.encoder_compatibility import get_feature_width, has_same_backbone
from otoflow.federation.protocol.messages import (
    Task,
    add_key_prefix,
    pack_arrays,
    select_by_key_prefix,
    unpack_arrays,
)
from otoflow.federation.protocol.plan import Plan, compute_inherited_cost
from otoflow.federation.server import initialization, strategies
from otoflow.federation.server.admission import (
    AWAITING_APPROVAL,
    RunClosedError,
    close_at_sites,
    reserve_at_sites,
    wait_for_approval,
)
from otoflow.federation.server.checkpoint import CheckpointMetadata, FederatedCheckpoint, get_run_prefix
from otoflow.federation.server.rounds import RoundResult, run_round
from otoflow.federation.server.secure_aggregation import (
    MaskingState,
    describe_shared_noise,
    sum_masked_replies,
)
from otoflow.federation.server.site_connection import SiteConnection, StepRequest, Transport
from otoflow.federation.statistics import calibration, dataset_statistics, evaluation_statistics
from otoflow.federation.statistics.public_projection import PublicProjection
from otoflow.images.decode import PREPROCESSING_VERSION
from otoflow.model.directory import ModelDirectory
from otoflow.model.spec import Decision, ModelSpec, PrivacyGuarantee
from otoflow.model.summary_features import compute_signature_size
from otoflow.parallel import limit_blas_threads
from otoflow.privacy.clipping import Arrays
from otoflow.promotion.gate import is_comparison_baseline
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteQuote:
    """A site's reply to a dry run. The numeric fields are None if it sent no profile."""

    refusal: str | None
    """A refusal code, `absent`, or None if the site would take part."""
    reason: str | None
    """None if the site would take part, at once or after approval."""
    epsilon_spent: float | None = None
    epsilon_after: float | None = None
    epsilon_budget: float | None = None
    delta: float | None = None
    unit: Unit | None = None
    needs_count: bool = False
    """Whether the site takes part only if a noised count finds its new cohorts large enough."""


def request_quotes(plan: Plan, transport: Transport, store: Store) -> dict[str, SiteQuote]:
    """Return whether each site would accept `plan`, and what it would charge. Nothing is charged."""
    connection = SiteConnection(plan, transport, store)
    replies = connection.send_requests(
        _create_requests_for_all_sites(plan, StepRequest(Task(step="check", dry_run=True)))
    )

    def create_quote(site: str) -> SiteQuote:
        refusal = None if site in replies else connection.refusals.get(site, "absent")
        reason = connection.describe_failure(site) if refusal not in (None, AWAITING_APPROVAL) else None
        profile = connection.profiles.get(site)
        if profile is None:
            return SiteQuote(refusal, reason)
        budget_status = profile.standing
        epsilon_after = profile.standing_after.epsilon_spent
        return SiteQuote(
            refusal,
            reason,
            budget_status.epsilon_spent,
            epsilon_after,
            budget_status.epsilon_budget,
            budget_status.delta,
            profile.unit,
            profile.needs_count,
        )

    return {site: create_quote(site) for site in plan.sites}


def coordinate_run(
    plan: Plan,
    transport: Transport,
    store: Store,
    on_round: Callable[[RoundResult], None] = lambda _: None,
    initial_model: ModelDirectory | None = None,
    champion: ModelDirectory | None = None,
) -> FederatedCheckpoint:
    """Run or resume `plan` to its end, and return the final checkpoint.

    Args:
        plan: The training plan.
        transport: Delivers requests to the sites.
        store: Holds the checkpoint and the sites' ledger heads.
        on_round: Called with the result of each round.
        initial_model: The initial model with which `plan` was created, if any.
        champion: The model to compare with on the sites' test splits, if any.
    """
    with store.lock(f"federation-{plan.run}"):
        connection = SiteConnection(plan, transport, store)
        checkpoint = run_training_rounds(plan, connection, store, on_round, initial_model)
        if not checkpoint.metadata.entered:
            _record_champion(checkpoint, champion)
        if not checkpoint.metadata.finished:
            with progress.report_step("Testing at the sites"):
                _run_assessment(checkpoint, connection)
            close_run(connection, store)
        return checkpoint


def close_run(connection: SiteConnection, store: Store) -> list[str]:
    """Close the run at its sites, and return those that confirmed."""
    checkpoint = FederatedCheckpoint.load(store, connection.plan.run)
    if checkpoint and not checkpoint.metadata.finished:
        checkpoint.save(closed=True)
    store.delete(_get_projection_key(connection.plan))
    return close_at_sites(connection)


@limit_blas_threads()
def run_training_rounds(
    plan: Plan,
    connection: SiteConnection,
    store: Store,
    on_round: Callable[[RoundResult], None],
    initial_model: ModelDirectory | None = None,
) -> FederatedCheckpoint:
    """Run or resume `plan` up to calibration, and return the checkpoint. The arguments are as in
    `coordinate_run`.
    """
    checkpoint = FederatedCheckpoint.load(store, plan.run) or _create_checkpoint(
        plan, connection, store, initial_model
    )
    if checkpoint.metadata.closed:
        raise RunClosedError(f"run {plan.run} is closed and cannot resume; start a new run")
    if checkpoint.plan.get_terms() != plan.get_terms():
        raise OtoflowError(f"run {plan.run} was begun with other settings; use those, or start a new run")
    checkpoint.metadata = checkpoint.metadata.replace(plan=plan)
    if checkpoint.metadata.spec:
        return checkpoint
    projection = (
        PublicProjection(**unpack_arrays(store.read(_get_projection_key(plan))))
        if _uses_projection(plan)
        else None
    )
    connection.set_basis(projection.basis if projection else None)
    census_request = _create_census_request(plan, projection)
    if not checkpoint.metadata.labels:
        with progress.report_step("Counting at the sites"):
            _run_census(checkpoint, connection, census_request, projection, initial_model)
    if projection and checkpoint.metadata.direction_count:
        projection = projection.truncate(checkpoint.metadata.direction_count)
        connection.set_basis(projection.basis)
        census_request = _create_census_request(plan, projection)
    progress.report_progress("Federated rounds", 0, plan.rounds)
    while checkpoint.metadata.rounds < plan.rounds:
        on_round(run_round(checkpoint, connection, census_request))
        progress.report_progress("Federated rounds", checkpoint.metadata.rounds, plan.rounds)
    _run_calibration(checkpoint, connection)
    return checkpoint


def _create_requests_for_all_sites(plan: Plan, request: StepRequest) -> dict[str, StepRequest]:
    return dict.fromkeys(plan.sites, request)


def _broadcast_request(
    checkpoint: FederatedCheckpoint, connection: SiteConnection, request: StepRequest
) -> dict[str, Arrays]:
    requests = _create_requests_for_all_sites(checkpoint.plan, request)
    replies = connection.send_requests(requests)
    masking = checkpoint.metadata.masking
    absent_count = len(masking.absent_sites) if masking else 0
    connection.require_all_sites(requests, replies, f"the {request.task.step}", absent_count)
    checkpoint.metadata = checkpoint.metadata.replace(
        profiles=checkpoint.metadata.profiles | connection.profiles
    )
    return replies


def _uses_projection(plan: Plan) -> bool:
    return plan.private and plan.starts_with_head


def _get_projection_key(plan: Plan) -> str:
    return f"{get_run_prefix(plan.run)}/subspace"


def _create_checkpoint(
    plan: Plan, connection: SiteConnection, store: Store, initial_model: ModelDirectory | None
) -> FederatedCheckpoint:
    """Create the checkpoint. No site is charged until every reachable site has accepted the plan."""
    cost = compute_inherited_cost(initial_model.spec, plan.recipe, plan.federation) if initial_model else 0
    if (cost, initial_model is not None and initial_model.spec.recipe.fine_tunes) != (
        plan.inherited_cost,
        plan.tuned_start,
    ):
        raise OtoflowError(
            "the first model is not the one that the run was planned with; start the run again"
        )
    wait_for_approval(connection)
    not_assessed_sets = [set(profile.not_assessed) for profile in connection.profiles.values()]
    unassessed_labels = set.intersection(set(plan.federation.labels), *not_assessed_sets)
    if unassessed_labels:
        raise OtoflowError(
            f"no site assesses {', '.join(sorted(unassessed_labels))}; leave it out of the run's labels"
        )
    if _uses_projection(plan):
        projection = PublicProjection.from_encoder(plan.recipe.encoder)
        if initial_model and not plan.recipe.head.hidden_units:
            network = initialization.read_network(initial_model)
            projection = projection.extend_basis(network.kernel * network.scale[:, None])
        store.write(_get_projection_key(plan), pack_arrays(vars(projection)))
    first_model_sites = (
        initialization.find_training_sites(initial_model)
        if initial_model and not initial_model.spec.dataset
        else set()
    )
    reserve_at_sites(connection)
    checkpoint = FederatedCheckpoint(
        store, CheckpointMetadata(plan=plan, first=initial_model.spec if initial_model else None), {}
    )
    masking = (
        MaskingState.from_profiles(plan, connection.profiles) if plan.federation.secure_aggregation else None
    )
    checkpoint.save(
        profiles=connection.profiles, first_model_sites=sorted(first_model_sites), masking=masking
    )
    return checkpoint


def _create_census_request(plan: Plan, projection: PublicProjection | None) -> StepRequest:
    width = get_feature_width(plan.recipe)
    if projection is None:
        return StepRequest(
            Task(step="census"),
            {"offset": np.zeros(width, np.float32)},
            dataset_statistics.get_shapes(plan, width, None),
        )
    task = Task(step="census", basis=compute_sha256(pack_arrays({"basis": projection.basis})))
    return StepRequest(
        task, {"offset": -projection.origin}, dataset_statistics.get_shapes(plan, width, projection.basis)
    )


def _run_census(
    checkpoint: FederatedCheckpoint,
    connection: SiteConnection,
    request: StepRequest,
    projection: PublicProjection | None,
    initial_model: ModelDirectory | None,
) -> None:
    plan = checkpoint.plan
    if checkpoint.metadata.masking:
        _collect_masked_census(checkpoint, connection, request, checkpoint.metadata.masking)
    else:
        _collect_site_censuses(checkpoint, connection, request)
    census = checkpoint.census
    declared_labels = [label for profile in checkpoint.metadata.profiles.values() for label in profile.labels]
    labels = census.choose_labels([*declared_labels, *(initial_model.spec.labels if initial_model else ())])
    _check_labels(connection, labels, checkpoint.store)
    prevalence = census.compute_prevalence(labels)
    direction_count = None
    # A first model needs every direction, and a site that missed the census must get the same request again.
    if projection and not initial_model and not _has_pending_census(checkpoint):
        direction_count = projection.choose_direction_count(census.mean_noise_stddev)
        projection = projection.truncate(direction_count)
    if plan.starts_with_head:
        standardisation = census.compute_standardisation(projection)
        network = initialization.create_prior_network(plan.recipe, standardisation, prevalence)
        if projection and not plan.recipe.head.hidden_units:
            network = replace(network, kernel=projection.create_initial_kernel(labels))
    else:
        network = initialization.create_random_network(
            plan.recipe, get_feature_width(plan.recipe), prevalence
        )
    if initial_model:
        if initial_model.spec != checkpoint.metadata.first:
            raise OtoflowError(f"run {plan.run} began from another first model; name that one by its version")
        network = initialization.transfer_initial_weights(
            network, labels, initialization.read_network(initial_model), initial_model.spec.labels
        )
    checkpoint.set_arrays("network", network.to_arrays())
    checkpoint.save(labels=labels, direction_count=direction_count)


def _has_pending_census(checkpoint: FederatedCheckpoint) -> bool:
    """Return whether a site may still send its census, which a masked run never allows."""
    return not checkpoint.metadata.masking and len(checkpoint.site_statistics) < len(checkpoint.plan.sites)


def _collect_site_censuses(
    checkpoint: FederatedCheckpoint, connection: SiteConnection, request: StepRequest
) -> None:
    checkpoint.set_site_arrays("census", _broadcast_request(checkpoint, connection, request))
    for site, factor in strategies.compute_cap_factors(checkpoint.plan, checkpoint.site_statistics).items():
        if factor < 1:
            log.warning(
                "The weight cap counts site %s at %.2g of the size that it reports. If that size is true, "
                "set a higher max_weight_ratio.",
                site,
                factor,
            )


def _collect_masked_census(
    checkpoint: FederatedCheckpoint, connection: SiteConnection, request: StepRequest, masking: MaskingState
) -> None:
    """Store the masked census, which needs every site that reserved the run, whatever the quorum."""
    participants = masking.select_participants(checkpoint.plan.sites)
    # A label's prevalence is among the sites that assess it, so if those differ it needs each site's size.
    not_assessed_sets = {frozenset(checkpoint.metadata.profiles[site].not_assessed) for site in participants}
    per_site = ("units",) if len(not_assessed_sets) > 1 else ()
    masked_request = masking.mask_request(request, participants, per_site)
    replies = connection.send_requests(dict.fromkeys(participants, masked_request))
    sums = sum_masked_replies(participants, replies)
    if sums is None:
        reasons = "; ".join(connection.describe_failure(site) for site in participants if site not in replies)
        run = checkpoint.plan.run
        raise OtoflowError(
            f"the masked census needs all {len(participants)} sites: {reasons or 'their sum is invalid'}. "
            f"Run {run} is paused, and can resume at no further cost. `otoflow federate --close {run}` ends "
            "it and refunds what it has not released"
        )
    checkpoint.set_arrays("pooled_census", sums)
    checkpoint.set_site_arrays(
        "census", {site: {name: replies[site][name] for name in per_site} for site in participants}
    )


def _check_labels(connection: SiteConnection, labels: tuple[str, ...], store: Store) -> None:
    """Close the run if the census found too few `labels` for a model. Warn if it found only one."""
    plan = connection.plan
    if plan.federation.labels or len(labels) > 1:
        return
    label_summary = f"no label besides {labels[0]}" if labels else "no label"
    problem = (
        f"the counts show {label_summary}; name the labels in --settings or the sites' policies, "
        "or raise epsilon"
    )
    if labels and plan.recipe.output == "sigmoid":
        log.warning("The model will assess one label: %s.", problem)
        return
    close_run(connection, store)
    raise RunClosedError(f"{problem}. The run is closed, and only its counts were charged")


def fit_decisions(
    checkpoint: FederatedCheckpoint, settings: calibration.CalibrationSettings | None = None
) -> dict[str, Decision]:
    """Return each label's decision from the calibration sums in `checkpoint`."""
    plan = checkpoint.plan
    labels = checkpoint.metadata.labels
    sums_by_site = checkpoint.get_site_arrays("calibration")
    site_sums = []
    for site, sums in sums_by_site.items():
        assessed = ~np.isin(labels, checkpoint.metadata.profiles[site].not_assessed)
        site_sums.append(calibration.mask_unassessed(sums["calibration"], assessed))
    noise_stddev = plan.statistic_noise["calibration"]
    masking = checkpoint.metadata.masking
    if masking:
        site_sums = list(select_by_key_prefix("pooled_calibration", checkpoint.arrays).values())
        noise_stddev *= masking.compute_noise_scale(len(masking.select_participants(plan.sites)))
    decisions = calibration.fit_decisions(
        np.array(site_sums),
        noise_stddev,
        checkpoint.network.compute_mean_image_logits(),
        checkpoint.prevalence,
        plan.recipe.output,
        settings or calibration.get_default_settings(plan.private),
    )
    return dict(zip(labels, decisions, strict=True))


def _run_calibration(checkpoint: FederatedCheckpoint, connection: SiteConnection) -> None:
    plan, labels = checkpoint.plan, checkpoint.metadata.labels
    shapes = {"calibration": calibration.get_shape(len(labels))}
    task = Task(step="calibration", labels=labels)
    request = StepRequest(
        task, checkpoint.network.to_arrays(), shapes, legacy_shapes={"calibration": (5, len(labels))}
    )
    if checkpoint.metadata.masking:
        _collect_masked_calibration(checkpoint, connection, request, checkpoint.metadata.masking)
    else:
        replies = _broadcast_request(checkpoint, connection, request)
        # Legacy sums are moments of the logits, from which the residuals cannot be derived.
        current_format_sums = {
            site: sums for site, sums in replies.items() if sums["calibration"].shape == shapes["calibration"]
        }
        checkpoint.set_site_arrays("calibration", current_format_sums)
    spec = ModelSpec(
        recipe=plan.recipe,
        taxonomy=plan.taxonomy,
        decisions=fit_decisions(checkpoint),
        signature_version=2,
        filter_version=2,
    )
    checkpoint.save(spec=spec)


def _collect_masked_calibration(
    checkpoint: FederatedCheckpoint, connection: SiteConnection, request: StepRequest, masking: MaskingState
) -> None:
    participants = masking.select_participants(checkpoint.plan.sites)
    requests = dict.fromkeys(participants, masking.mask_request(request, participants))
    replies = connection.send_requests(requests)
    connection.require_all_sites(requests, replies, "the calibration")
    sums = sum_masked_replies(participants, replies)
    if sums is None:
        log.warning(
            "The calibration has no valid masked sum, so scores are calibrated from the census alone."
        )
    checkpoint.set_arrays("pooled_calibration", sums or {})


def _record_champion(checkpoint: FederatedCheckpoint, champion: ModelDirectory | None) -> None:
    """Fix the baseline model, since a site answers the assessment only once.

    A champion with another backbone is omitted, because the sites may lack its weights.
    """
    if (
        champion
        and is_comparison_baseline(champion.spec, checkpoint.synthetic)
        and has_same_backbone(champion.spec.recipe, checkpoint.plan.recipe)
        and champion.spec.preprocessing == PREPROCESSING_VERSION
    ):
        checkpoint.set_arrays("champion", initialization.read_network(champion).to_arrays())
        checkpoint.save(champion=champion.spec, entered=True)
    else:
        checkpoint.save(entered=True)


def _run_assessment(checkpoint: FederatedCheckpoint, connection: SiteConnection) -> None:
    plan, spec = checkpoint.plan, checkpoint.metadata.spec
    assert spec
    baseline_spec = checkpoint.metadata.champion
    task = Task(
        step="assessment",
        models={"challenger": spec} | ({"champion": baseline_spec} if baseline_spec else {}),
    )
    arrays = add_key_prefix("challenger", checkpoint.network.to_arrays())
    arrays |= add_key_prefix("champion", select_by_key_prefix("champion", checkpoint.arrays))
    arrays["prevalence"] = checkpoint.prevalence
    shapes = evaluation_statistics.get_shapes(len(spec.labels), plan.private) | {
        "comparison": (
            evaluation_statistics.measure_paired_comparison(spec, baseline_spec, checkpoint.prevalence).size,
        ),
        "reference": (compute_signature_size(spec, get_feature_width(plan.recipe)),),
    }
    legacy_shapes = {"scores": (2, *shapes["scores"][1:])} | ({} if baseline_spec else {"comparison": (3,)})
    replies = _broadcast_request(
        checkpoint, connection, StepRequest(task, arrays, shapes, legacy_shapes=legacy_shapes)
    )
    checkpoint.set_site_arrays("assessment", replies)

    # The privacy unit depends on which sites took part, which is known only after the last release.
    initial_spec = checkpoint.metadata.first
    privacy_units = {profile.unit for profile in checkpoint.metadata.profiles.values()}
    if initial_spec and initial_spec.privacy:
        privacy_units.add(initial_spec.privacy.unit)
    unit: Unit = "group" if "group" in privacy_units else "patient"
    privacy = (
        PrivacyGuarantee(
            epsilon=plan.epsilon,
            delta=plan.federation.delta,
            unit=unit,
            shared_noise=describe_shared_noise(plan, checkpoint.metadata.masking, initial_spec),
        )
        if plan.private
        else None
    )
    checkpoint.save(spec=spec.replace(privacy=privacy, synthetic=checkpoint.synthetic), finished=True)
