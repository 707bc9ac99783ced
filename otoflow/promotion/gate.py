"""The promotion gate: whether a challenger may become champion, from the two versions' stored evidence."""

import math
from collections.abc import Collection, Iterator, Sequence

from otoflow.model.evaluation_results import (
    Comparison,
    Evidence,
    compute_base_fingerprint,
    compute_model_fingerprint,
    find_serious_labels,
)
from otoflow.model.spec import ModelSpec, PrivacyGuarantee
from otoflow.model.verdicts import ConfusionCounts
from otoflow.promotion.checks import Check, annotate_check, create_check, select_decisive_check
from otoflow.promotion.evaluations import EvaluationRecord
from otoflow.promotion.label_checks import check_dropped_labels, check_new_findings
from otoflow.promotion.statistical_checks import (
    check_comparison,
    check_prior,
    drop_insignificant_overall_loss,
    name_site_recall,
)

ROUNDING_TOLERANCE_FACTOR = 1.01
"""Runs calibrated to one ε differ by less than this factor."""
_SAME_MODEL_DETAIL = "it has the champion's graph and decisions"


def run_gate_checks(
    challenger: ModelSpec,
    evidence: Evidence | None,
    champion: ModelSpec | None,
    champion_evidence: Evidence | None = None,
    evaluations: Sequence[EvaluationRecord] = (),
) -> list[Check]:
    """Return every check of the base model. The challenger passes if all of them do."""
    records = [record for record in evaluations if record.model == compute_model_fingerprint(challenger)]
    if champion is None or not is_comparison_baseline(champion, challenger.synthetic):
        return [_check_prior(evidence, records), *check_new_findings(challenger, evidence, (), records)]
    return [
        *check_origin(challenger.synthetic, champion.synthetic),
        check_dropped_labels(challenger, champion, champion_evidence),
        _check_privacy(challenger.privacy, champion.privacy),
        *_check_sites(
            evidence.sources if evidence else (), champion_evidence.sources if champion_evidence else ()
        ),
        *_compare_with_champion(challenger, evidence, champion, records),
        *check_new_findings(challenger, evidence, champion.labels, records),
        *_check_adapted_evaluations(champion, records),
    ]


def is_comparison_baseline(champion: ModelSpec, synthetic: bool) -> bool:
    """Return whether a challenger is compared with `champion`. `synthetic` is the challenger's flag.

    A synthetic champion is no baseline for a real challenger, which is checked as a first champion.
    """
    return synthetic or not champion.synthetic


def check_origin(synthetic: bool, champion_synthetic: bool) -> list[Check]:
    """Return a final failure if a synthetic model would replace a real champion, or else no check."""
    if synthetic and not champion_synthetic:
        detail = "a model trained on generated images never replaces a real one"
        return [create_check("synthetic", False, detail, final=True)]
    return []


def _check_prior(evidence: Evidence | None, records: Sequence[EvaluationRecord]) -> Check:
    checks = []
    if evidence and evidence.over_prior and evidence.over_prior.overall:
        checks.append(check_prior("label prior", evidence.over_prior.overall))
    for record in records:
        if record.comparison.rival is None and record.comparison.overall:
            checks.append(annotate_check(check_prior("label prior", record.comparison.overall), str(record)))
    missing = create_check("evidence", False, "missing: it was not scored against the label prior")
    return max(checks, key=lambda check: check.passed, default=missing)


def _check_sites(challenger_sites: Collection[str], champion_sites: Collection[str]) -> Iterator[Check]:
    """Fail if a site was dropped. Sources are named after directories, so all-new names count as renamed."""
    dropped_sites = ", ".join(site for site in champion_sites if site not in challenger_sites)
    if dropped_sites:
        is_renamed = len(challenger_sites) >= len(champion_sites) and set(challenger_sites).isdisjoint(
            champion_sites
        )
        detail = (
            f"tested at {', '.join(challenger_sites) or 'no site'}, but not at {dropped_sites} as "
            "the champion was"
        )
        yield create_check("sites", is_renamed, detail)


def _check_privacy(
    challenger_privacy: PrivacyGuarantee | None, champion_privacy: PrivacyGuarantee | None
) -> Check:
    def describe_privacy(privacy: PrivacyGuarantee | None) -> str:
        if privacy is None:
            return "none"
        shared_noise = privacy.shared_noise
        condition = (
            f" if {shared_noise.honest_sites} of {len(shared_noise.sites)} sites are honest, "
            f"otherwise ε = {shared_noise.fallback_epsilon or math.inf:.3g}"
            if shared_noise
            else ""
        )
        return f"ε = {privacy.epsilon:.3g}, δ = {privacy.delta:g} a {privacy.unit}{condition}"

    passed = champion_privacy is None or (
        challenger_privacy is not None
        and _get_comparable_epsilon(challenger_privacy, champion_privacy)
        <= champion_privacy.epsilon * ROUNDING_TOLERANCE_FACTOR
        and challenger_privacy.delta <= champion_privacy.delta
        and challenger_privacy.unit in ("patient", champion_privacy.unit)
    )
    return create_check(
        "privacy",
        passed,
        f"{describe_privacy(challenger_privacy)}; the champion has {describe_privacy(champion_privacy)}",
    )


def _get_comparable_epsilon(challenger: PrivacyGuarantee, champion: PrivacyGuarantee) -> float:
    """Return the challenger's ε against as many dishonest sites as the champion's ε allows."""
    assumption = challenger.shared_noise
    if assumption is None or (
        champion.shared_noise and assumption.max_dishonest_sites >= champion.shared_noise.max_dishonest_sites
    ):
        return challenger.epsilon
    return assumption.fallback_epsilon or math.inf


def _compare_with_champion(
    challenger: ModelSpec, evidence: Evidence | None, champion: ModelSpec, records: Sequence[EvaluationRecord]
) -> list[Check]:
    """Return, for each check, the decisive result among the run's comparison and the evaluations."""
    champion_fingerprint = compute_base_fingerprint(champion)
    is_same_model = champion_fingerprint == compute_base_fingerprint(challenger)
    run_comparison = evidence.over_champion if evidence else None
    problem = _find_comparison_problem(run_comparison, champion_fingerprint)
    records = [
        record for record in records if record.comparison.rival == champion_fingerprint and not record.adapted
    ]
    if problem and is_same_model:
        return [create_check("base model", True, _SAME_MODEL_DETAIL)]
    if problem and not records:
        remedy = "run `otoflow evaluate` on it, or train again, to compare the two"
        return [create_check("evidence", False, f"{problem}; {remedy}")]

    required = _list_required_checks(evidence, find_serious_labels(challenger, champion))
    checks = {check.name.casefold(): check for check in required}
    notes = []
    if run_comparison and not problem:
        run_checks = _check_comparison(run_comparison, _get_counts(evidence), checks)
        checks |= {check.name.casefold(): check for check in run_checks}
        notes += _note_changed_labels(run_comparison, "the champion's data set")
    for record in sorted(records, key=lambda record: record.image_count):
        notes += _note_changed_labels(record.comparison, f"the version's data set ({record})")
        comparison = record.comparison if problem else drop_insignificant_overall_loss(record.comparison)
        for check in _check_comparison(comparison, {}, checks):
            previous = checks.get(check.name.casefold())
            if previous is None and check.result == "inconclusive":
                continue  # A few cases at one more site must not add a requirement.
            evaluated = annotate_check(check, str(record))
            checks[check.name.casefold()] = select_decisive_check(previous or evaluated, evaluated)
    for key, check in checks.items():
        if is_same_model and check.result != "pass":
            checks[key] = _resolve_check(check, _SAME_MODEL_DETAIL)
        elif run_comparison and not problem and run_comparison.same_scores and check.result == "inconclusive":
            checks[key] = _resolve_check(
                check, "it has the champion's thresholds, and its scores on every image"
            )
    return [*checks.values(), *notes]


def _find_comparison_problem(comparison: Comparison | None, champion_fingerprint: str) -> str | None:
    if comparison is None:
        return "missing: it was not scored beside a champion"
    if comparison.rival != champion_fingerprint:
        return "stale: it was scored beside another champion"
    if comparison.overall is None:
        return "missing: no test image was new to both it and the champion"
    return None


def _list_required_checks(evidence: Evidence | None, serious_labels: Sequence[str]) -> list[Check]:
    """Return each serious finding's checks as inconclusive, which they stay if no comparison has a case."""
    names = [f"recall {label}" for label in serious_labels]
    if evidence and len(evidence.sources) > 1:
        for site, result in evidence.sources.items():
            for label in serious_labels:
                counts = result.labels[label].counts if label in result.labels else None
                if counts and not any(counts.noise_stddev) and counts.recall.total > 0:
                    names.append(name_site_recall(label, site))
    detail = "0 units with the finding were scored by both models"
    return [Check(name=name, result="inconclusive", detail=detail, serious=True) for name in names]


def _check_comparison(
    comparison: Comparison, counts: dict[str, ConfusionCounts], required: Collection[str]
) -> list[Check]:
    """With one source, its checks repeat the pooled ones, and are returned only if they are `required`."""
    pooled = comparison.replace(sources={}, site_recall={})
    names = {check.name.casefold() for check in check_comparison(pooled, counts)}.union(required)
    checks = [
        check
        for check in check_comparison(comparison, counts)
        if len(comparison.sources) > 1 or check.name.casefold() in names
    ]
    caveat = "the champion may have trained on these images"
    return checks if comparison.held_out else [annotate_check(check, caveat) for check in checks]


def _check_adapted_evaluations(champion: ModelSpec, records: Sequence[EvaluationRecord]) -> Iterator[Check]:
    """Yield the losses that an evaluation has shown against the champion's adaptation of the same site."""
    for record in records:
        if record.adapted and record.comparison.rival == compute_model_fingerprint(champion):
            for check in _check_comparison(drop_insignificant_overall_loss(record.comparison), {}, ()):
                if check.result == "fail":
                    yield annotate_check(check, f"at {', '.join(record.comparison.sources)}; {record}")


def _resolve_check(check: Check, reason: str) -> Check:
    return check.replace(result="pass", detail=f"{check.detail.partition(';')[0]}; {reason}")


def _note_changed_labels(comparison: Comparison, origin: str) -> list[Check]:
    changes = ", ".join(f"{label} on {count}" for label, count in comparison.changed_labels.items())
    detail = f"changed since {origin}: {changes} of the images"
    return [Check(name="test labels", result="note", detail=detail)] if changes else []


def _get_counts(evidence: Evidence | None) -> dict[str, ConfusionCounts]:
    results = evidence.overall.labels if evidence else {}
    return {label: result.counts for label, result in results.items() if result.counts}
