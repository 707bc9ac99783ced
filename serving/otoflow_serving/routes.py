"""The HTTP API: KServe's V1 and V2, feedback, metrics and the page."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from kserve.constants.constants import INFERENCE_CONTENT_LENGTH_HEADER
from kserve.protocol.rest import v2_datamodels as v2
from kserve.protocol.rest.v1_endpoints import V1Endpoints
from kserve.protocol.rest.v2_endpoints import V2Endpoints
from starlette.exceptions import HTTPException

from otoflow_serving import baselines, cloud_events, records, request_parsing, schemas, tensors
from otoflow_serving.authentication import CURRENT_CALLER, Authenticator
from otoflow_serving.feedback import Feedback
from otoflow_serving.limits import RequestError
from otoflow_serving.metrics import CONTENT_TYPE
from otoflow_serving.middleware import AdmissionMiddleware
from otoflow_serving.model import OtoflowDataPlane

PAGE_DIRECTORY = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Vary": "Accept",
}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Error, "description": "The request is invalid; the message gives the cause."},
    503: {"model": schemas.Error, "description": "The server is at a limit. Try again soon."},
}


def create_application(data_plane: OtoflowDataPlane, authenticator: Authenticator) -> FastAPI:
    """Return the ASGI application. A route's `name` fixes its OpenAPI operation id."""
    metrics = data_plane.model.service.metrics
    app = FastAPI(
        title="otoflow", version=version("otoflow"), docs_url=None, redoc_url=None, responses=_ERROR_RESPONSES
    )
    app.include_router(records.create_record_router(data_plane))
    app.include_router(_create_v1_router(data_plane))
    app.include_router(_create_v2_router(data_plane))
    app.include_router(baselines.create_baseline_router(metrics.drift_monitor, authenticator))
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    app.add_middleware(
        AdmissionMiddleware,
        authenticator=authenticator,
        metrics=metrics,
        upload_quota=data_plane.model.service.upload_quota,
    )
    app.add_exception_handler(HTTPException, _handle_framework_error)
    app.add_exception_handler(RequestValidationError, _handle_framework_error)

    @app.get("/", include_in_schema=False)
    async def get_page(request: Request) -> Response:
        if "text/html" not in request.headers.get("accept", "text/html"):  # This is V1's liveness check too.
            return _build_json_response(await data_plane.live() | {"page": "open this address in a browser"})
        return FileResponse(PAGE_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    @app.get("/model", name="about", tags=["Page"])
    async def describe_model() -> schemas.About:
        """Return the served model, and the display names of its labels for the caller's site."""
        served_model = data_plane.model.get_served_model()
        site = CURRENT_CALLER.get().site_key
        spec = served_model.predictor.get_spec(site)
        unfit_labels = served_model.unfit_findings.list_labels(site)
        return schemas.About(
            name=data_plane.model.name,
            model_version=served_model.version,
            site=site,
            site_validated=served_model.predictor.is_site_validated(site),
            synthetic=spec.synthetic,
            exclusive=spec.recipe.output == "softmax",
            labels=[
                schemas.Label(
                    id=label.id,
                    name=label.title,
                    serious=label.serious,
                    assessed=label.id in spec.decisions,
                    unfit=label.id in unfit_labels,
                )
                for label in spec.taxonomy.labels
            ],
        )

    @app.get("/metrics", name="prometheus", tags=["Monitoring"], response_class=Response)
    def get_metrics() -> Response:
        return Response(metrics.render_exposition(), media_type=CONTENT_TYPE)

    if not authenticator.allows_anonymous and not authenticator.gateway_header:
        _add_security_scheme(app)
    return app


def _create_v1_router(data_plane: OtoflowDataPlane) -> APIRouter:
    router = APIRouter(prefix="/v1/models", tags=["V1"])
    router.get("", description="The models of this server.")(V1Endpoints(data_plane).models)

    @router.post(
        "/{name}:predict", response_model=schemas.PredictionResponse, openapi_extra=schemas.IMAGES_BODY
    )
    async def predict(
        name: str,
        request: Request,
        exam: schemas.ExamQuery = False,
        laterality: schemas.LateralityQuery = None,
    ) -> Response:
        """Return one answer per image, clip or exam, in order. A bad one fails only its own entry."""
        data_plane.get_served_model(name)
        exams = await request_parsing.parse_request_exams(request, exam, laterality)
        return _build_response(request, name, await data_plane.model.predict({"instances": exams}))

    @router.post("/{name}:explain", response_model=schemas.Explanations, openapi_extra=schemas.IMAGES_BODY)
    async def explain(
        name: str,
        request: Request,
        count: bool = False,
        exam: schemas.ExamQuery = False,
        laterality: schemas.LateralityQuery = None,
    ) -> Response:
        """Return each answer, with a heat map for each finding. An exam's are of its best frame.

        Set `count` if the image is not also sent to `:predict`, so that monitoring sees it once.
        """
        data_plane.get_served_model(name)
        exams = await request_parsing.parse_request_exams(request, exam, laterality)
        return _build_response(
            request, name, await data_plane.model.explain({"instances": exams, "count": count})
        )

    @router.post(
        "/{name}:feedback", name="feedback", openapi_extra=schemas.describe_json_body(schemas.Correction)
    )
    async def submit_feedback(name: str, request: Request) -> Feedback:
        """Confirm or correct an answer. Later feedback on the same answer replaces it."""
        data_plane.get_served_model(name)
        correction = await request_parsing.parse_validated_body(request, schemas.Correction, "feedback")
        return await data_plane.model.service.record_feedback(CURRENT_CALLER.get(), correction)

    router.get("/{name}", response_model=v2.ModelReadyResponse)(_create_readiness_handler(data_plane))
    return router


def _create_v2_router(data_plane: OtoflowDataPlane) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["V2"])
    endpoints = V2Endpoints(data_plane)
    router.get("", description="The server's name, version and extensions.")(endpoints.metadata)
    router.get("/health/live", description="Whether the server runs.")(endpoints.live)
    router.get("/health/ready", description="Whether the server can answer.")(endpoints.ready)
    router.get("/models", description="The models of this server.")(endpoints.models)

    async def get_model_metadata(name: str, request: Request) -> dict[str, Any]:
        """Return the model's version, input and outputs."""
        return data_plane.get_model_metadata(name, request.path_params.get("version"))

    async def infer(name: str, request: Request) -> Response:
        """Return scores and findings as tensors, and each image's complete answer as JSON."""
        version = request.path_params.get("version")
        data_plane.get_served_model(name, version)
        json_length = request.headers.get(INFERENCE_CONTENT_LENGTH_HEADER)
        infer_request = tensors.parse_rest_request(
            await request_parsing.read_body(request), json_length, name
        )
        infer_request.model_version = version
        content, headers = data_plane.encode(name, await data_plane.model.predict(infer_request), {}, {})
        if headers:
            return Response(content, 200, headers, "application/octet-stream")
        return _build_response(request, name, content)

    for path, parameters in (
        ("/models/{name}", {}),
        ("/models/{name}/versions/{version}", schemas.VERSION_PARAMETER),
    ):
        router.get(
            path, name="model_metadata", response_model=v2.ModelMetadataResponse, openapi_extra=parameters
        )(get_model_metadata)
        router.get(f"{path}/ready", response_model=v2.ModelReadyResponse, openapi_extra=parameters)(
            _create_readiness_handler(data_plane)
        )
        router.post(
            f"{path}/infer",
            response_model=v2.InferenceResponse,
            openapi_extra=schemas.TENSORS_BODY | parameters,
        )(infer)
    return router


def _create_readiness_handler(data_plane: OtoflowDataPlane) -> Any:
    async def model_ready(name: str, request: Request) -> dict[str, Any]:
        """Return whether the model is ready."""
        data_plane.get_served_model(name, request.path_params.get("version"))
        return {"name": name, "ready": await data_plane.model_ready(name)}

    return model_ready


def _build_response(request: Request, model_name: str, values: Any) -> Response:
    """Return `values` as JSON, in a CloudEvent if the request was a structured one, as KServe does."""
    if not request.headers.get("content-type", "").lower().startswith(cloud_events.MEDIA_TYPE):
        return _build_json_response(values)
    event = cloud_events.build_response_event(model_name, values)
    return Response(orjson.dumps(event), media_type=cloud_events.MEDIA_TYPE)


def _build_json_response(values: Any) -> Response:
    return Response(orjson.dumps(values), media_type="application/json")


async def _handle_framework_error(request: Request, error: Exception) -> Response:
    """Convert FastAPI's errors to the protocol's error format, without echoing the request."""
    if isinstance(error, RequestValidationError):
        messages = []
        for detail in error.errors()[:10]:
            location = ".".join(map(str, detail["loc"]))
            messages.append(f"{location}: {detail['msg']}")
        raise RequestError("; ".join(messages))
    assert isinstance(error, HTTPException)
    if isinstance(error.__cause__, RequestError):
        raise error.__cause__
    return Response(
        orjson.dumps({"error": error.detail}), error.status_code, error.headers, "application/json"
    )


def _add_security_scheme(app: FastAPI) -> None:
    """Add the bearer security scheme to the OpenAPI document."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path.startswith("/v2/health/") else [{"token": []}]
