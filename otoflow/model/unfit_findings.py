"""The findings for which a version's stored evidence gives the verdict `unfit`, by site."""

from otoflow.model.adaptation import read_adaptations
from otoflow.model.directory import EVIDENCE_FILE, ModelDirectory
from otoflow.model.evaluation_results import EvaluationResult, Evidence
from otoflow.model.verdicts import Verdict, compute_verdict


class UnfitFindings:
    """Looks up the unfit findings of `model`, whose files are read once."""

    def __init__(self, model: ModelDirectory) -> None:
        self._taxonomy = model.spec.taxonomy
        self._pooled_verdicts: dict[str, Verdict] = {}
        self._verdicts_by_site: dict[str, dict[str, Verdict]] = {}
        if EVIDENCE_FILE in model.spec.files:
            evidence = Evidence.from_model(model)
            self._pooled_verdicts = self._compute_verdicts(evidence.overall)
            for site, result in evidence.sources.items():
                self._verdicts_by_site[site.casefold()] = self._compute_verdicts(result)
        for site, adaptation in read_adaptations(model).items():
            self._verdicts_by_site[site] = self._compute_verdicts(adaptation.evidence.overall)

    def list_labels(self, site: str | None) -> list[str]:
        """Return the unfit labels at `site`. Where its own evidence is too little, the pooled one decides."""
        site_verdicts = self._verdicts_by_site.get((site or "").casefold(), {})
        verdicts = self._pooled_verdicts | site_verdicts
        return [label for label, verdict in verdicts.items() if verdict is Verdict.UNFIT]

    def _compute_verdicts(self, result: EvaluationResult) -> dict[str, Verdict]:
        """Return the verdict of each label that has enough evidence for one."""
        verdicts = {
            label: compute_verdict(label_result.counts, self._taxonomy[label].serious)
            for label, label_result in result.labels.items()
        }
        return {
            label: verdict
            for label, verdict in verdicts.items()
            if verdict is not Verdict.INSUFFICIENT_EVIDENCE
        }
