"""Additions to a record from the options of `otoflow record`."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from otoflow.config.label_exclusion import find_contradicting_label
from otoflow.config.taxonomy import Taxonomy
from otoflow.records.exam_record import ClinicianVerdict, ExamRecord
from otoflow.records.source import InvalidRecordError, validate_identifier


def add_verdict(record: ExamRecord, clinician: str, finding_names: Sequence[str]) -> ExamRecord:
    """Return `record` with the clinician's verdict, which covers `finding_names` and the scored labels."""
    taxonomy = record.taxonomy
    labels = list(dict.fromkeys(taxonomy.resolve_label(name, "--finding") for name in finding_names))
    contradicting_label = find_contradicting_label(taxonomy, labels)
    if contradicting_label:
        raise InvalidRecordError(
            f"--finding {contradicting_label} contradicts another finding; remove either"
        )
    clinician = validate_identifier("--clinician", clinician)
    return replace(
        record, verdict=ClinicianVerdict(labels, record.model_assessed, clinician, datetime.now(UTC))
    )


def add_codes(record: ExamRecord, taxonomy: Taxonomy) -> ExamRecord:
    """Return `record` with the standard codes that `taxonomy` gives to findings of the same id."""
    unknown_ids = [
        entry.id for entry in taxonomy.labels if entry.codes and entry.id not in record.taxonomy.ids
    ]
    if unknown_ids:
        raise InvalidRecordError(
            f"--taxonomy has codes for {', '.join(unknown_ids)}, which the model lacks; use its label ids"
        )
    codes = {finding.id: finding.codes for finding in taxonomy.labels if finding.codes}
    findings = [
        finding.replace(codes=codes.get(finding.id, finding.codes)) for finding in record.taxonomy.labels
    ]
    return replace(record, taxonomy=Taxonomy(labels=tuple(findings)))
