"""The request and response schemas of the OpenAPI document, in which the class names are public."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import BaseModel, Field

from otoflow.images.laterality import Laterality
from otoflow.model.prediction import ExamSummary
from otoflow.serialization import ImmutableModel
from otoflow_serving import limits
from otoflow_serving.feedback import ContradictionPolicy

ExamQuery = Annotated[bool, Query(description="Give one answer for all the files, as one ear.")]
LateralityQuery = Annotated[
    Laterality | None, Query(description="The ear. DICOM files may name it themselves.")
]


class Error(ImmutableModel):
    error: str


class Answer(ImmutableModel):
    id: str = Field(description="Identifies this answer in feedback.")
    labels: list[str] = Field(description="The findings, most probable first.")
    scores: dict[str, float] = Field(description="The calibrated probability of each assessed label.")
    thresholds: dict[str, float]
    not_assessed: list[str] = Field(
        description="Labels that the model does not assess: it has not ruled them out."
    )
    needs_review: bool
    review_reason: str | None
    site_validated: bool = Field(
        description="Whether the version was trained on, or adapted to, labelled images of the caller's site."
    )
    site_drifted: bool | None = Field(
        description="Whether the site's recent images have drifted. Null if the version has no reference."
    )
    laterality: Laterality | None = Field(description="The ear, from the caller or the DICOM header.")
    exam: ExamSummary | None = Field(description="The frames behind the answer. Null for a single still.")
    model_version: str


class Explanation(Answer):
    picture: str = Field(description="The network's input, of an exam's best frame, as a JPEG in base64.")
    heat_maps: dict[str, str] = Field(
        description="For each finding, a PNG in base64 to overlay on `picture`."
    )


class PredictionResponse(ImmutableModel):
    predictions: list[Answer | Error]


class Explanations(ImmutableModel):
    explanations: list[Explanation | Error]


class Correction(ImmutableModel):
    id: str = Field(max_length=1000, description="The answer's id.")
    labels: list[str] = Field(max_length=1000, description="Every finding that is present.")
    assessed: list[str] | None = Field(
        None,
        max_length=1000,
        description="The labels that the clinician was shown. By default, those that the answer scored.",
    )
    reference: str | None = Field(
        None, max_length=200, description="Your own identifier. `otoflow forget` matches a patient id here."
    )
    on_contradiction: ContradictionPolicy = Field(
        "flag",
        description="For labels that contradict each other: store them with `contradiction` set (flag), "
        "answer with status 409 (reject), or store them as confirmed (accept).",
    )


class Label(ImmutableModel):
    id: str
    name: str
    serious: bool
    assessed: bool
    unfit: bool = Field(description="Whether the version's evidence finds it unfit at the caller's site.")


class About(ImmutableModel):
    name: str
    model_version: str
    site: str
    site_validated: bool
    synthetic: bool
    exclusive: bool = Field(description="Whether the most probable label is reported, at any threshold.")
    labels: list[Label]


def describe_body(content: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the OpenAPI entry of a body that its route parses itself. `content` maps media types to
    schemas.
    """
    media_types = {media_type: {"schema": schema} for media_type, schema in content.items()}
    return {"requestBody": {"required": True, "content": media_types}}


def describe_json_body(model: type[BaseModel]) -> dict[str, Any]:
    return describe_body({"application/json": model.model_json_schema()})


def _describe_object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(properties), "properties": properties}


def _describe_batch(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": 1, "maxItems": limits.MAX_BATCH_IMAGES}


_FILE_SCHEMA = {"type": "string", "format": "binary"}
_BASE64_SCHEMA = {"type": "string", "contentEncoding": "base64"}
_IMAGE_INSTANCE_SCHEMA = _describe_object(b64=_BASE64_SCHEMA)
_INSTANCE_SCHEMA = {
    "type": "object",
    "properties": {"laterality": {"enum": ["left", "right"]}},
    "anyOf": [_IMAGE_INSTANCE_SCHEMA, _describe_object(exam=_describe_batch(_IMAGE_INSTANCE_SCHEMA))],
}
_TENSOR_SCHEMA = _describe_object(
    name={"type": "string", "examples": ["image"]},
    datatype={"const": "BYTES"},
    shape={"type": "array", "items": {"type": "integer", "minimum": -1}, "maxItems": 2},
    data=_describe_batch(_BASE64_SCHEMA),
)
VERSION_PARAMETER = {
    "parameters": [{"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}]
}
IMAGES_BODY = describe_body(
    {
        "application/json": _describe_object(instances=_describe_batch(_INSTANCE_SCHEMA)),
        "multipart/form-data": _describe_object(image=_describe_batch(_FILE_SCHEMA)),
        "image/*": _FILE_SCHEMA,
        "video/*": _FILE_SCHEMA,
    }
)
TENSORS_BODY = describe_body(
    {
        "application/json": _describe_object(
            inputs={"type": "array", "items": _TENSOR_SCHEMA, "minItems": 1, "maxItems": 1}
        ),
        "application/octet-stream": _FILE_SCHEMA | {"description": "The binary tensor extension."},
    }
)
