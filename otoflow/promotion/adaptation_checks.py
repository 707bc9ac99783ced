"""The gate's checks of site adaptations, from the cross-validated evidence that each one stores."""

from collections.abc import Iterator, Mapping

from otoflow.model.adaptation import Adaptation
from otoflow.model.spec import ModelSpec
from otoflow.promotion.checks import Check, create_check
from otoflow.promotion.statistical_checks import (
    check_jaccard,
    check_minimum_recall,
    check_prior,
    name_site_recall,
)


def check_adaptations(
    spec: ModelSpec,
    adaptations: Mapping[str, Adaptation],
    champion_adaptations: Mapping[str, Adaptation],
    has_real_champion: bool,
) -> list[Check]:
    """Return the checks of each new, changed or dropped adaptation. Keys are case-folded site names."""
    checks = []
    for key, champion_adaptation in champion_adaptations.items():
        if key not in adaptations:
            detail = "the champion is adapted to this site; run `otoflow adapt` on the challenger too"
            checks.append(create_check(f"adaptation {champion_adaptation.site}", False, detail))
            continue
        labels = adaptations[key].apply_to_spec(spec).labels
        dropped_labels = ", ".join(label for label in champion_adaptation.heads if label not in labels)
        if dropped_labels:
            checks.append(
                create_check(
                    f"labels at {champion_adaptation.site}", False, f"no longer assesses {dropped_labels}"
                )
            )
    for key, adaptation in adaptations.items():
        if adaptation == champion_adaptations.get(key):
            continue
        if adaptation.synthetic and has_real_champion:
            detail = "an adaptation to generated images never joins a real champion"
            checks.append(create_check(f"synthetic at {adaptation.site}", False, detail, final=True))
        checks += _check_evidence(spec, adaptation)
    return checks


def _check_evidence(spec: ModelSpec, adaptation: Adaptation) -> Iterator[Check]:
    site, evidence = adaptation.site, adaptation.evidence
    if evidence.over_prior and evidence.over_prior.overall:
        yield check_prior(f"label prior at {site}", evidence.over_prior.overall)
    else:
        yield create_check(f"evidence at {site}", False, "missing: it was not scored against the label prior")
    if evidence.over_champion and evidence.over_champion.overall:
        gain = evidence.over_champion.overall
        yield check_jaccard(f"adaptation {site}", "overall", gain, baseline="the base model")
    for label, result in evidence.overall.labels.items():
        if not (result.counts and spec.taxonomy[label].serious):
            continue
        name, recall = name_site_recall(label, site), result.counts.recall
        if recall.total or label in adaptation.heads:
            check = check_minimum_recall(name, recall).replace(adapted=True)
        else:
            check = Check(name=name, result="note", detail="no case at the site; the base model decides it")
        yield check
