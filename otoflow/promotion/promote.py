"""Moving the `champion` alias: promotion through the gate, and rollback."""

import getpass
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from otoflow.errors import OtoflowError
from otoflow.model.adaptation import read_adaptations
from otoflow.model.directory import ModelDirectory
from otoflow.model.evaluation_results import Evidence
from otoflow.model.predictor import Predictor
from otoflow.promotion.adaptation_checks import check_adaptations
from otoflow.promotion.checks import Check, create_check
from otoflow.promotion.evaluation_artifacts import load_evaluation_records
from otoflow.promotion.events import OVERRIDE_TAG, STATUS, Action, PromotionEvent
from otoflow.promotion.gate import check_origin, is_comparison_baseline, run_gate_checks
from otoflow.promotion.history import ConcurrentUpdateError, PromotionHistory
from otoflow.promotion.patient_data_checks import check_patient_data
from otoflow.registry.client import open_registry, set_tag_or_alias
from otoflow.registry.direct_reader import CHAMPION, SPEC_CHECKSUM_TAG, RegistryUnavailableError
from otoflow.registry.versions import fetch_model, find_version, get_version

MANUAL_CHANGE_ACTOR = "the MLflow UI or API"
"""MLflow does not record who set an alias."""
MAX_REASON_LENGTH = 250
"""An event must fit the 6,000 characters of an MLflow parameter, even with every letter escaped."""


@dataclass(frozen=True)
class PromotionOutcome:
    version: str
    event: PromotionEvent | None = None
    """None if the version was champion already."""
    checks: Sequence[Check] = ()

    def describe_refusal(self) -> str | None:
        """Return why the gate refused the version and what can be done, or None if it did not."""
        if self.event is None or self.event.action != "refused":
            return None
        failed_checks = [check for check in self.checks if not check.passed]
        sentences = [f"the gate refused version {self.version} ({self.event.problems})."]
        if self.event.champion:
            sentences.append(f"Version {self.event.champion} stays champion.")
        if any(check.final for check in failed_checks):
            return " ".join([*sentences, "No override applies."])
        inconclusive = [check for check in failed_checks if check.result == "inconclusive"]
        if any(check.adapted for check in inconclusive):
            sentences.append(
                "Label more of the site's ears with that finding, and run `otoflow adapt` again."
            )
        if any(not check.adapted for check in inconclusive):
            sentences.append(
                f"For more evidence, run `otoflow evaluate SOURCE --model {self.version} --site NAME` on "
                "labelled images that neither it nor a champion trained on, and promote again."
            )
        return " ".join([*sentences, "To promote it all the same, add --override REASON."])


def promote_version(name: str, override: str | None = None) -> PromotionOutcome:
    """Run the gate on the version with the alias or number `name`, record the event, and return the
    result.

    `override` is the reason to promote the version even if checks fail.
    """
    if override is not None and not override.strip():
        raise OtoflowError('an override needs a reason, such as --override "agreed at the review of 3 May"')
    reason = _validate_reason(override or "")
    with open_registry() as client:
        version = get_version(client, name)
        number = str(version.version)

        def try_promotion(history: PromotionHistory) -> PromotionOutcome:
            if _find_manual_alias_target(client, history) not in (None, number):
                _gate_manual_alias_change(client, history)
                raise ConcurrentUpdateError
            if history.champion == number:
                set_tag_or_alias(client.set_registered_model_alias, CHAMPION, number)
                return PromotionOutcome(number)
            return _gate_version(client, history, version, get_user_name(), reason)

        return _retry_on_conflict(client, try_promotion)


def roll_back_champion(reason: str = "") -> PromotionEvent:
    """Restore the previous champion without comparing evidence, and return the recorded event."""
    reason = _validate_reason(reason)

    def try_rollback(history: PromotionHistory) -> PromotionEvent:
        if event := _gate_manual_alias_change(client, history):
            if event.action == "refused" and event.champion:
                return event  # The refusal undid the latest alias change, which completes the rollback.
            raise ConcurrentUpdateError
        if not (history.champion and history.previous_champion):
            raise OtoflowError("there is no earlier champion to roll back to; see `otoflow versions`")
        if problems := _find_restore_problem(client, history):
            raise OtoflowError(
                f"version {history.previous_champion} cannot be restored ({problems}); choose another with "
                "`otoflow promote VERSION --override REASON`"
            )
        return history.record_event(
            _create_event(get_user_name(), "rolled back", history.champion, history.previous_champion, reason)
        )

    with open_registry() as client:
        get_version(client, CHAMPION)
        return _retry_on_conflict(client, try_rollback)


def reconcile_champion_alias(client: MlflowClient) -> ModelVersion | None:
    """Return the champion to serve. A manually moved alias first passes the gate, or is reset."""

    def try_reconciliation(history: PromotionHistory) -> ModelVersion | None:
        if _gate_manual_alias_change(client, history):
            raise ConcurrentUpdateError
        return find_version(client, history.champion) if history.champion else None

    return _retry_on_conflict(client, try_reconciliation) if find_version(client, CHAMPION) else None


def revert_champion(client: MlflowClient, failed_version: str, served_version: str, problem: str) -> None:
    """Move the alias from `failed_version`, which could not be served, back to `served_version`."""

    def try_revert(history: PromotionHistory) -> None:
        if history.champion == failed_version and not _find_manual_alias_target(client, history):
            history.record_event(
                _create_event(get_user_name(), "reverted", failed_version, served_version, problems=problem)
            )

    _retry_on_conflict(client, try_revert)


def get_user_name() -> str:
    """Return the user name to record in the promotion history."""
    if name := os.environ.get("OTOFLOW_USER") or os.environ.get("MLFLOW_TRACKING_USERNAME"):
        return name[:100]
    try:
        user = getpass.getuser()
    except KeyError, OSError:  # A container's user may have no name.
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"[:100]


def _retry_on_conflict[T](client: MlflowClient, attempt: Callable[[PromotionHistory], T]) -> T:
    """Return `attempt` of the current history, and retry after each concurrent update."""
    while True:
        with suppress(ConcurrentUpdateError):
            return attempt(PromotionHistory.read(client))


def _find_manual_alias_target(client: MlflowClient, history: PromotionHistory) -> str | None:
    """Return the version that was aliased manually, if the gate has not checked it yet."""
    aliased = find_version(client, CHAMPION)
    if not aliased or str(aliased.version) == history.champion:
        return None
    # With no champion to restore it to, the alias may have been left on a refused version.
    is_refused = aliased.tags.get(STATUS) == "refused" and not aliased.tags.get(OVERRIDE_TAG, "").strip()
    if is_refused and not (history.champion and find_version(client, history.champion)):
        return None
    return str(aliased.version)


def _gate_manual_alias_change(client: MlflowClient, history: PromotionHistory) -> PromotionEvent | None:
    """Gate a manual alias change and return its event, or None if there was no such change."""
    number = _find_manual_alias_target(client, history)
    if not number:
        return None
    if history.champion and number == history.previous_champion:
        if problems := _find_restore_problem(client, history):
            return history.record_event(
                _create_event(MANUAL_CHANGE_ACTOR, "refused", number, history.champion, problems=problems)
            )
        return history.record_event(
            _create_event(MANUAL_CHANGE_ACTOR, "rolled back", history.champion, number)
        )
    version = get_version(client, number)
    reason = version.tags.get(OVERRIDE_TAG, "").strip()[:MAX_REASON_LENGTH]
    return _gate_version(client, history, version, MANUAL_CHANGE_ACTOR, reason).event


def _gate_version(
    client: MlflowClient, history: PromotionHistory, version: ModelVersion, actor: str, reason: str
) -> PromotionOutcome:
    """Run the gate on `version`, and record its promotion or refusal."""
    number = str(version.version)
    checks = _run_version_checks(client, version, history.champion)
    failed_checks = [check for check in checks if not check.passed]
    problems = _format_checks(failed_checks)
    if failed_checks and (not reason or any(check.final for check in failed_checks)):
        event = _create_event(actor, "refused", number, history.champion, reason, problems)
    else:
        event = _create_event(actor, "promoted", number, number, reason, problems)
    for checked_version in (version, find_version(client, history.champion) if history.champion else None):
        if checked_version and SPEC_CHECKSUM_TAG not in checked_version.tags:
            _read_or_describe_error(partial(_pin_spec_checksum, client, checked_version))
    return PromotionOutcome(number, history.record_event(event), checks)


def _pin_spec_checksum(client: MlflowClient, version: ModelVersion) -> None:
    """Tag a version from 0.2.0 or earlier with its checksum, so that any later edit is detected."""
    checksum = fetch_model(client, version).compute_spec_checksum()
    set_tag_or_alias(client.set_model_version_tag, str(version.version), SPEC_CHECKSUM_TAG, checksum)


def _run_version_checks(client: MlflowClient, version: ModelVersion, champion: str | None) -> list[Check]:
    """Return every check of `version` against the version numbered `champion`."""
    model = _read_or_describe_error(lambda: _load_verified_model(client, version))
    if isinstance(model, str):
        return [create_check("integrity", False, model, final=True)]
    checks = [create_check("integrity", True, "every file matches its checksum, and it loads")]
    checks += check_patient_data(version, model)
    champion_model = (
        _read_or_describe_error(lambda: fetch_model(client, get_version(client, champion)))
        if champion
        else None
    )
    if champion and isinstance(champion_model, str):
        return [
            *checks,
            *check_origin(model.spec.synthetic, _is_synthetic(client, champion)),
            create_check("evidence", False, f"missing: the champion is unreadable: {champion_model}"),
        ]
    assert not isinstance(champion_model, str)
    evidence = _read_or_describe_error(lambda: Evidence.from_model(model))
    champion_evidence = (
        _read_or_describe_error(lambda: Evidence.from_model(champion_model)) if champion_model else None
    )
    records = _read_or_describe_error(lambda: load_evaluation_records(client, version))
    if isinstance(records, str):
        checks.append(create_check("evaluations", False, records))
    checks += run_gate_checks(
        model.spec,
        None if isinstance(evidence, str) else evidence,
        champion_model.spec if champion_model else None,
        None if isinstance(champion_evidence, str) else champion_evidence,
        () if isinstance(records, str) else records,
    )
    return checks + _check_adaptations(model, champion_model)


def _check_adaptations(model: ModelDirectory, champion: ModelDirectory | None) -> list[Check]:
    if champion is None or not is_comparison_baseline(champion.spec, model.spec.synthetic):
        return check_adaptations(model.spec, read_adaptations(model), {}, has_real_champion=False)
    champion_adaptations = _read_or_describe_error(partial(read_adaptations, champion))
    if isinstance(champion_adaptations, str):
        return [
            create_check("evidence", False, f"missing: the champion is unreadable: {champion_adaptations}")
        ]
    return check_adaptations(
        model.spec, read_adaptations(model), champion_adaptations, not champion.spec.synthetic
    )


def _find_restore_problem(client: MlflowClient, history: PromotionHistory) -> str:
    """Return why the previous champion cannot be restored, or an empty string."""
    champion, previous = str(history.champion), str(history.previous_champion)
    model = _read_or_describe_error(lambda: _load_verified_model(client, get_version(client, previous)))
    if isinstance(model, str):
        return model
    checks = check_origin(model.spec.synthetic, _is_synthetic(client, champion))
    return _format_checks(checks + check_patient_data(get_version(client, previous), model))


def _load_verified_model(client: MlflowClient, version: ModelVersion) -> ModelDirectory:
    """Return the model of `version`, after verifying its checksums and that it loads."""
    model = fetch_model(client, version)
    model.verify_checksums()
    Predictor(model)
    return model


def _is_synthetic(client: MlflowClient, number: str) -> bool:
    """Return the version's `synthetic` tag, which is readable even if its files are damaged."""
    version = find_version(client, number)
    return version is not None and version.tags.get("synthetic") == "true"


def _read_or_describe_error[T](read: Callable[[], T]) -> T | str:
    """Return the result of `read`, or its error message. A registry outage is raised instead."""
    try:
        return read()
    except RegistryUnavailableError:
        raise
    except OtoflowError as error:
        return str(error)


def _format_checks(checks: Sequence[Check]) -> str:
    return " | ".join(map(str, checks))


def _validate_reason(reason: str) -> str:
    reason = reason.strip()
    if len(reason) > MAX_REASON_LENGTH:
        raise OtoflowError(f"the reason has {len(reason)} characters; shorten it to {MAX_REASON_LENGTH}")
    return reason


def _create_event(
    actor: str, action: Action, version: str, champion: str | None, reason: str = "", problems: str = ""
) -> PromotionEvent:
    event = PromotionEvent(
        at=datetime.now(UTC), by=actor, action=action, version=version, champion=champion, reason=reason
    )
    while len(event.replace(problems=problems).to_json()) > 6000:
        problems = problems[: len(problems) * 9 // 10] + "…"
    return event.replace(problems=problems)
