"""Prediction, explanation and feedback, independent of the protocol."""

import asyncio
import base64
import io
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from otoflow.errors import OtoflowError
from otoflow.images.clips import SAMPLE_COUNT, is_clip
from otoflow.images.laterality import find_laterality
from otoflow.images.limits import UnreadableImageError
from otoflow.model.directory import ModelDirectory
from otoflow.model.exam import ExamResult
from otoflow.model.explanation import Explainer
from otoflow.model.prediction import Prediction
from otoflow.model.predictor import Predictor
from otoflow.model.unfit_findings import UnfitFindings
from otoflow.parallel import get_core_count
from otoflow.records.limitations import Limitations
from otoflow.storage.store import Store
from otoflow_serving import limits
from otoflow_serving.answer_ids import AnswerIdIssuer
from otoflow_serving.authentication import Caller
from otoflow_serving.feedback import Feedback, FeedbackRepository
from otoflow_serving.limits import BadImageError, RequestError, SiteQuota
from otoflow_serving.metrics import ServerMetrics
from otoflow_serving.micro_batcher import MicroBatcher, StagedJob
from otoflow_serving.schemas import Correction

log = logging.getLogger(__name__)

UploadedImage = bytes | UnreadableImageError
"""An image file, or the error from parsing its entry in the request."""
ResponseEntry = dict[str, Any]
"""One exam's answer, or `{"error": ...}`."""


@dataclass(frozen=True)
class UploadedExam:
    """The files that give one answer: a still, a clip, or several of one ear."""

    files: Sequence[UploadedImage]
    laterality: str | None = None


@dataclass(frozen=True)
class ServedModel:
    """A loaded model. A request uses one throughout, so a model swap never splits a batch."""

    version: str
    predictor: Predictor
    explainer: Explainer
    unfit_findings: UnfitFindings
    issuer: AnswerIdIssuer
    issuer_registered: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class PredictionOptions:
    """The options that apply to every image of one request."""

    served_model: ServedModel
    site: str
    """The caller's `site_key`."""
    explain: bool = False
    record_metrics: bool = True
    """Whether the images count towards the findings' metrics and drift."""


class PredictionService:
    """Holds the served model, the quotas and the metrics that all protocols share."""

    def __init__(self, model_directory: ModelDirectory, version: str, store: Store) -> None:
        self.metrics = ServerMetrics(store)
        self.feedback_repository = FeedbackRepository(store)
        self.upload_quota = SiteQuota(
            limits.MAX_BYTES_IN_FLIGHT, limits.MAX_SITE_BYTES_IN_FLIGHT, "MiB of uploads", unit_size=2**20
        )
        self.queue_quota = SiteQuota(limits.MAX_QUEUED_IMAGES, limits.MAX_SITE_QUEUED_IMAGES, "queued images")
        self._micro_batcher = MicroBatcher()
        # Each of these threads uses several cores. Being separate, they never make a still wait for a clip.
        self._exam_executor = ThreadPoolExecutor(max(1, get_core_count() // 2), "exam")
        self._swap_lock = threading.Lock()
        self._feedback_executor = ThreadPoolExecutor(1, "feedback")
        self.swap_model(model_directory, version)

    def swap_model(self, model_directory: ModelDirectory, version: str) -> None:
        """Serve this model from now on. If it fails to load, raise OtoflowError and keep the previous one."""
        with self._swap_lock:
            try:
                served_model = _load_served_model(model_directory, version)
            except OtoflowError:
                self.metrics.record_error("model_load")
                raise
            threading.Thread(target=self._register_issuer, args=(served_model,), daemon=True).start()
            self.metrics.set_served_model(version, served_model.predictor)
            self.served_model = served_model

    async def predict_exams(
        self, options: PredictionOptions, uploads: Sequence[UploadedExam]
    ) -> list[ResponseEntry]:
        """Return one entry per exam, in order. Call it from the event loop only."""
        file_count = sum(len(upload.files) for upload in uploads)
        limits.check_batch_size(file_count)
        if options.explain:
            limits.check_batch_size(len(uploads), limits.MAX_EXPLAIN_IMAGES)
        queued_at = time.perf_counter()
        with self.queue_quota.hold(options.site, file_count):
            still_entries = await self._micro_batcher.run_jobs(
                self._process_still(options, upload, queued_at) for upload in uploads
            )
            # A request queues one exam at a time, so other requests' exams are interleaved with its own.
            with self.queue_quota.hold(options.site, SAMPLE_COUNT if None in still_entries else 0):
                loop = asyncio.get_running_loop()
                entries = [
                    entry
                    or await loop.run_in_executor(self._exam_executor, self._process_exam, options, upload)
                    for entry, upload in zip(still_entries, uploads, strict=True)
                ]
        errors = [entry["error"] for entry in entries if "error" in entry]
        if errors and len(uploads) == 1:
            raise BadImageError(errors[0])
        for _ in errors:
            self.metrics.record_error(BadImageError.kind)
        return entries

    async def record_feedback(self, caller: Caller, correction: Correction) -> Feedback:
        """Store `correction` as feedback, and return it once it is written."""
        try:
            async with asyncio.timeout(limits.FEEDBACK_TIMEOUT_SECONDS):
                return await asyncio.wrap_future(
                    self._feedback_executor.submit(self._store_feedback, caller, correction)
                )
        except RequestError:
            raise
        except (OtoflowError, OSError) as error:  # A timeout is an OSError.
            log.error("Feedback could not be stored: %r", error)
            raise RequestError("the store did not take the feedback; send it again later", 503) from None

    def _store_feedback(self, caller: Caller, correction: Correction) -> Feedback:
        if not self.served_model.issuer_registered.is_set():
            self.feedback_repository.register_issuer(self.served_model.issuer)
        feedback = self.feedback_repository.create_feedback(
            caller,
            correction.id,
            correction.labels,
            assessed=correction.assessed,
            reference=correction.reference,
            on_contradiction=correction.on_contradiction,
        )
        if self.feedback_repository.save_feedback(feedback):
            self.metrics.record_feedback(caller.site_key, feedback.predicted, feedback.labels)
        return feedback

    def _process_still(
        self, options: PredictionOptions, upload: UploadedExam, queued_at: float
    ) -> StagedJob[ResponseEntry | None]:
        """Answer a single still, yielding between stages for the micro-batcher. Return None for any other."""
        metrics = self.metrics
        predictor = options.served_model.predictor
        metrics.record_stage_time("queue", time.perf_counter() - queued_at)
        if len(upload.files) != 1:
            return None
        [image] = upload.files
        if isinstance(image, UnreadableImageError):
            return {"error": str(image)}
        try:
            if is_clip(image):
                return None
            with metrics.time_stage("decode"):
                pixels = predictor.decode_image(image)
                laterality = find_laterality(image, upload.laterality)
        except UnreadableImageError as error:
            return {"error": str(error)}
        yield
        with metrics.time_stage("infer"):
            output = predictor.run_inference(pixels)
        yield
        with metrics.time_stage("judge"):
            prediction = replace(predictor.postprocess_output(output, options.site), laterality=laterality)
        yield
        return self._build_entry(options, upload, ExamResult(prediction, output, output))

    def _process_exam(self, options: PredictionOptions, upload: UploadedExam) -> ResponseEntry:
        predictor = options.served_model.predictor
        try:
            with self.metrics.time_stage("exam"):
                result = predictor.predict_exam(upload.files, options.site, upload.laterality)
        except UnreadableImageError as error:
            return {"error": str(error)}
        return self._build_entry(options, upload, result)

    def _build_entry(
        self, options: PredictionOptions, upload: UploadedExam, result: ExamResult
    ) -> ResponseEntry:
        """Return the answer to `upload`, and count it once in the metrics and for drift."""
        metrics = self.metrics
        served_model = options.served_model
        predictor = served_model.predictor
        prediction = result.prediction
        if options.record_metrics:
            metrics.record_prediction(options.site, predictor, result.typical_output, prediction)
        is_drifted = metrics.drift_monitor.is_drifted(options.site) if predictor.reference else None
        prediction = replace(prediction, site_drifted=is_drifted)
        spec = predictor.get_spec(options.site)
        decisions = spec.decisions
        unfit_labels = served_model.unfit_findings.list_labels(options.site)
        limitations = Limitations.from_prediction(prediction, spec, unfit_labels)
        files = [file for file in upload.files if isinstance(file, bytes)]
        entry = {
            "id": served_model.issuer.issue_id(
                options.site,
                prediction.labels,
                decisions,
                files,
                prediction.laterality,
                limitations,
                _list_unused_files(upload, prediction),
            ),
            **vars(prediction),
            "thresholds": {label: decision.threshold for label, decision in decisions.items()},
            "model_version": served_model.version,
        }
        if options.explain:
            with metrics.time_stage("explain"):
                entry |= _build_explanation(served_model.explainer, options.site, result)
        return entry

    def _register_issuer(self, served_model: ServedModel) -> None:
        """Store the issuer, with exponential backoff. A store outage delays feedback, never predictions."""
        retry_delay = 1.0
        while True:
            try:
                self.feedback_repository.register_issuer(served_model.issuer)
            except (OtoflowError, OSError) as error:
                log.warning("Feedback cannot be accepted until the store is available: %s", error)
                retry_delay = min(2 * retry_delay, 300)
                time.sleep(retry_delay)
            else:
                served_model.issuer_registered.set()
                return


def _list_unused_files(upload: UploadedExam, prediction: Prediction) -> list[bytes]:
    """Return the files without a usable frame, or none if no file has one, as at an unfamiliar site."""
    used_indexes = {frame["file"] for frame in prediction.exam["frames"]} if prediction.exam else set()
    return [
        file
        for index, file in enumerate(upload.files)
        if used_indexes and index not in used_indexes and isinstance(file, bytes)
    ]


def _build_explanation(explainer: Explainer, site: str, result: ExamResult) -> ResponseEntry:
    """Return the model's input for the best frame and a heat map per finding, in base64."""
    buffer = io.BytesIO()
    Image.fromarray(result.best_output.pixels).save(buffer, "JPEG", quality=92)
    overlays = explainer.render_overlays(result, site)
    return {
        "picture": base64.b64encode(buffer.getvalue()).decode(),
        "heat_maps": {label: base64.b64encode(png).decode() for label, png in overlays.items()},
    }


def _load_served_model(model_directory: ModelDirectory, version: str) -> ServedModel:
    predictor = Predictor(model_directory)
    issuer = AnswerIdIssuer.generate(
        version, model_directory.spec, *map(predictor.get_spec, predictor.adapted_sites)
    )
    return ServedModel(version, predictor, Explainer(predictor), UnfitFindings(model_directory), issuer)
