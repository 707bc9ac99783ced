from pathlib import Path
from typing import Annotated

import typer

from otoflow.errors import OtoflowError
from otoflow_api.prediction import warn_about_site
from otoflow_cli.commands.predict import ModelOption
from otoflow_cli.terminal import escape_control_characters, print_note


def record(
    exam: Annotated[
        Path, typer.Argument(exists=True, help="An image, a clip, or a directory of one ear's stills.")
    ],
    dicom: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a DICOM Structured Report here.")
    ] = None,
    fhir: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a FHIR DiagnosticReport's bundle here.")
    ] = None,
    model: ModelOption = "champion",
    site: Annotated[str | None, typer.Option(metavar="NAME", help="The site that took the images.")] = None,
    laterality: Annotated[
        str | None, typer.Option(metavar="left|right", help="The ear, if no file names it.")
    ] = None,
    patient: Annotated[
        str | None, typer.Option(metavar="ID", help="The patient's id, if no file has it.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option(metavar="Patient/ID", help="The patient on your FHIR server.")
    ] = None,
    clinician: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who gives the verdict that makes the record final.")
    ] = None,
    findings: Annotated[
        list[str] | None,
        typer.Option("--finding", metavar="LABEL", help="A finding that the clinician sees. Repeat it."),
    ] = None,
    answer_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="A served answer, with its stored verdict.")
    ] = None,
    taxonomy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, dir_okay=False, help="Take standard codes from this one."),
    ] = None,
) -> None:
    """Write one exam's answer for the patient's record. It is preliminary without a clinician's verdict."""
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.model.batch_prediction import list_exams, predict_exams
    from otoflow.model.directory import ModelDirectory
    from otoflow.model.predictor import Predictor
    from otoflow.model.unfit_findings import UnfitFindings
    from otoflow.records.amendments import add_codes, add_verdict
    from otoflow.records.dicom_report import encode_dicom_report
    from otoflow.records.exam_record import ExamRecord
    from otoflow.records.fhir_report import encode_fhir_report
    from otoflow.records.source import RecordSource
    from otoflow.registry.export import get_model_version
    from otoflow.registry.lookup import is_model_path, load_version
    from otoflow.storage.store import open_store, write_atomically

    _check_output_paths([path for path in (dicom, fhir) if path])
    if bool(clinician) != bool(findings):
        raise OtoflowError("a verdict needs both --clinician NAME and --finding LABEL")
    listing = list_exams([exam], group_stills=exam.is_dir())
    if len(listing.exams) != 1:
        raise OtoflowError(f"{exam} holds {len(listing.exams)} exams; give one file, or one ear's stills")
    if is_model_path(model):
        model_directory = ModelDirectory.open(Path(model))
        version = get_model_version(model_directory)
    else:
        version, model_directory = load_version(model)
    predictor = Predictor(model_directory)
    warn_about_site(predictor, site)
    [(local_exam, result)] = predict_exams(predictor, listing.exams, site, laterality)
    if isinstance(result, str):
        raise OtoflowError(f"{exam}: {result}")
    prediction = result.prediction
    for path, reason in [*listing.skipped, *local_exam.list_unreadable_files(prediction)]:
        print_note(f"skipped: {path}: {reason}")
    files = [read_bytes() for read_bytes in local_exam.readers.values()]
    unfit_labels = UnfitFindings(model_directory).list_labels(site)
    exam_record = ExamRecord.from_prediction(
        prediction, predictor.get_spec(site), version, site, unfit_labels
    )
    if answer_id is not None:
        from otoflow_serving.answer_records import apply_earlier_answer
        from otoflow_serving.authentication import LOCAL_SITE, Caller
        from otoflow_serving.feedback import FeedbackRepository

        repository, caller = FeedbackRepository(open_store()), Caller(site or LOCAL_SITE)
        exam_record = apply_earlier_answer(exam_record, files, repository, caller, answer_id)
    if clinician and findings:
        exam_record = add_verdict(exam_record, clinician, findings)
    if taxonomy:
        exam_record = add_codes(exam_record, Taxonomy.from_file(taxonomy))
    source = RecordSource.from_files(files, prediction, patient)
    documents = {}
    if dicom:
        documents[dicom] = encode_dicom_report(exam_record, source)
    if fhir:
        documents[fhir] = encode_fhir_report(exam_record, source, subject)
    for path, content in documents.items():
        write_atomically(path, content)
    print(escape_control_characters(exam_record.build_conclusion()))


def _check_output_paths(paths: list[Path]) -> None:
    """Refuse an existing file, which may be the source image or a final record."""
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise OtoflowError("give --dicom FILE, --fhir FILE, or both with different files")
    for path in paths:
        if path.exists():
            raise OtoflowError(f"{path} exists, and a record never replaces a file; name a new one")
