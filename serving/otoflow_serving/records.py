"""`:record`: an answer as a DICOM SR or a FHIR report. Their libraries are imported on first use."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from otoflow.errors import OtoflowError
from otoflow.model.prediction import Prediction
from otoflow.records.exam_record import ExamRecord
from otoflow.records.source import InvalidRecordError, RecordSource
from otoflow_serving import limits, request_parsing, schemas
from otoflow_serving.answer_records import apply_earlier_answer
from otoflow_serving.authentication import CURRENT_CALLER, Caller
from otoflow_serving.limits import RequestError
from otoflow_serving.model import OtoflowDataPlane
from otoflow_serving.prediction_service import PredictionOptions, PredictionService

RecordFormat = Literal["fhir", "dicom"]
_RESPONSE_CONTENT = {
    "application/fhir+json": {"schema": {"type": "object", "required": ["resourceType", "entry"]}},
    "application/dicom": {"schema": {"type": "string", "format": "binary"}},
}


def create_record_router(data_plane: OtoflowDataPlane) -> APIRouter:
    router = APIRouter(tags=["V1"])
    service = data_plane.model.service

    @router.post(
        "/v1/models/{name}:record",
        name="record",
        response_class=Response,
        responses={200: {"content": _RESPONSE_CONTENT}},
        openapi_extra=schemas.IMAGES_BODY,
    )
    async def create_record(
        name: str,
        request: Request,
        record_format: Annotated[RecordFormat, Query(alias="format")] = "fhir",
        answer_id: Annotated[
            str | None, Query(alias="id", description="An earlier answer to the same files.")
        ] = None,
        exam: schemas.ExamQuery = False,
        laterality: schemas.LateralityQuery = None,
        patient: Annotated[str | None, Query(description="The patient's id, if no file has it.")] = None,
        subject: Annotated[str | None, Query(description="For FHIR, such as Patient/123.")] = None,
    ) -> Response:
        """Return one exam's record. It is final if the answer `id` has feedback, and else preliminary."""
        served_model = data_plane.get_served_model(name)
        caller = CURRENT_CALLER.get()
        uploads = await request_parsing.parse_request_exams(request, exam, laterality)
        if len(uploads) != 1:
            raise RequestError("a record is of one exam; send one file, or one ear's files with ?exam=true")
        options = PredictionOptions(served_model, caller.site_key, record_metrics=answer_id is None)
        [entry] = await service.predict_exams(options, uploads)
        prediction = Prediction(**{field.name: entry[field.name] for field in fields(Prediction)})
        spec = served_model.predictor.get_spec(caller.site_key)
        unfit_labels = served_model.unfit_findings.list_labels(caller.site_key)
        record = ExamRecord.from_prediction(
            prediction, spec, served_model.version, caller.site_key, unfit_labels
        )
        files = uploads[0].files
        if answer_id is None:
            record = replace(record, answer_id=entry["id"])
        else:
            record = await _load_earlier_answer(service, caller, answer_id, record, files)
        try:
            source = await asyncio.to_thread(RecordSource.from_files, files, prediction, patient)
            return await asyncio.to_thread(_encode_response, record, source, record_format, subject)
        except InvalidRecordError as error:
            raise RequestError(str(error)) from None

    return router


async def _load_earlier_answer(
    service: PredictionService, caller: Caller, answer_id: str, record: ExamRecord, files: Sequence[object]
) -> ExamRecord:
    repository = service.feedback_repository
    try:
        async with asyncio.timeout(limits.FEEDBACK_TIMEOUT_SECONDS):
            return await asyncio.to_thread(apply_earlier_answer, record, files, repository, caller, answer_id)
    except RequestError:
        raise
    except (OtoflowError, OSError) as error:  # A timeout is an OSError.
        logging.getLogger(__name__).error("Feedback could not be read: %r", error)
        raise RequestError("the store did not return the answer's feedback; ask again later", 503) from None


def _encode_response(
    record: ExamRecord, source: RecordSource, record_format: RecordFormat, subject: str | None
) -> Response:
    if record_format == "dicom":
        from otoflow.records import dicom_report

        return Response(dicom_report.encode_dicom_report(record, source), media_type=dicom_report.MEDIA_TYPE)
    from otoflow.records import fhir_report

    return Response(
        fhir_report.encode_fhir_report(record, source, subject), media_type=fhir_report.MEDIA_TYPE
    )
