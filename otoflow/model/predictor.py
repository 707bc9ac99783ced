"""From an image's bytes to findings. Commands, the pyfunc, the endpoint and evaluation all use this."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

import numpy as np

from otoflow.array_types import Floats
from otoflow.errors import OtoflowError
from otoflow.images.clips import is_clip
from otoflow.images.decode import PREPROCESSING_VERSION, Pixels, decode_image
from otoflow.images.laterality import find_laterality
from otoflow.images.surround_noise import remove_surround_noise
from otoflow.model.adaptation import SiteModel, get_site_profiles, read_adaptations
from otoflow.model.directory import GRAPH_FILE, ModelDirectory
from otoflow.model.exam import ExamFile, ExamFrame, ExamReader, ExamResult, ScoredFrame, answer_exam
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import InputFilter, ReviewReason
from otoflow.model.onnx_session import create_onnx_session
from otoflow.model.prediction import Prediction, list_findings
from otoflow.model.reference_profile import DriftReference
from otoflow.model.spec import ModelSpec
from otoflow.parallel import map_in_threads

MICRO_BATCH_SIZE = 4
"""How many images a thread takes through each stage at once. The network evicts everything else from the CPU
caches, so preprocessing and postprocessing take nearly twice as long for a single image."""


class Predictor:
    """Runs a model on images and exams. It is thread-safe, and runs each still on the calling thread."""

    def __init__(self, model: ModelDirectory) -> None:
        if model.spec.preprocessing != PREPROCESSING_VERSION:
            raise OtoflowError(
                f"the model needs preprocessing version {model.spec.preprocessing}, and this release has "
                f"version {PREPROCESSING_VERSION}; upgrade otoflow"
            )
        self.model_directory = model
        self.spec = model.spec
        reference = DriftReference.from_model(model)
        adaptations = read_adaptations(model)
        self.input_filter = InputFilter(model.spec, reference)
        self.reference = reference.with_sites(get_site_profiles(adaptations)) if reference else None
        self.adapted_sites = tuple(adaptation.site for adaptation in adaptations.values())
        self._site_models = {site: SiteModel(self.spec, adaptations[site]) for site in adaptations}
        trained_sites = reference.list_validated_sites() if reference else []
        self._validated_sites = {*adaptations, *map(str.casefold, trained_sites)}
        graph, size = model.read(GRAPH_FILE), self.spec.recipe.encoder.image_size
        try:
            self._session = create_onnx_session(graph)
            trial_output = self.run_inference(np.full((size, size, 3), 128, np.uint8))
            trial_scores = [self.input_filter.compute_in_distribution_score(trial_output)]
            for site in (None, *self.adapted_sites):
                trial_scores += self.postprocess_output(trial_output, site).scores.values()
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise OtoflowError(f"the model in {model.path} cannot be run: {error}") from None
        if not np.isfinite(trial_scores).all():
            raise OtoflowError(f"the model in {model.path} is damaged: its scores are not numbers")

    def predict(self, image: bytes, site: str | None = None, laterality: str | None = None) -> Prediction:
        """Return the prediction for the content of a still or a clip, with any adaptation to `site`.

        Raises:
            UnreadableImageError: `image` cannot be decoded, or its DICOM header contradicts `laterality`.
        """
        if is_clip(image):
            return self.predict_exam([image], site, laterality).prediction
        prediction = self.postprocess_output(self.run_inference(self.decode_image(image)), site)
        return replace(prediction, laterality=find_laterality(image, laterality))

    def predict_exam(
        self, files: Iterable[ExamFile], site: str | None = None, laterality: str | None = None
    ) -> ExamResult:
        """Return one answer for the stills and clips of one ear. Its frames are scored on every core.

        Raises:
            UnreadableImageError: No file can be decoded, or the files are not of one ear.
        """
        reader = ExamReader(self.spec.recipe.encoder.image_size, laterality)
        with closing(reader.read_frames(files)) as frames:
            scored_frames = list(map_in_threads(lambda frame: self.score_frame(frame, site), frames))
        return answer_exam(self.get_spec(site), reader, scored_frames)

    def score_frame(self, frame: ExamFrame, site: str | None = None) -> ScoredFrame:
        """Return one frame of an exam, with the prediction that it would get as a still.

        If a camera's stills have an exactly black surround, video noise there makes a frame unfamiliar, so
        such a frame is scored again without it. Other cameras' domains include a noisy surround.
        """
        output = self.run_inference(frame.pixels)
        scored_frame = ScoredFrame(frame.reference, output, self.postprocess_output(output, site))
        if not frame.is_from_clip or scored_frame.drop_reason != ReviewReason.UNFAMILIAR:
            return scored_frame
        pixels = remove_surround_noise(frame.pixels)
        if pixels is None:
            return scored_frame
        output = self.run_inference(pixels)
        denoised_frame = ScoredFrame(frame.reference, output, self.postprocess_output(output, site))
        return scored_frame if denoised_frame.drop_reason else denoised_frame

    def get_spec(self, site: str | None = None) -> ModelSpec:
        """Return the labels, thresholds and `not_assessed` that apply to `site`."""
        site_model = self.get_site_model(site)
        return site_model.spec if site_model else self.spec

    def get_site_model(self, site: str | None) -> SiteModel | None:
        """Return the adaptation of `site`, or None if the base model answers it. Letter case is ignored."""
        return self._site_models.get(site.casefold()) if site else None

    def is_site_validated(self, site: str | None) -> bool:
        """Return whether the version was trained on, or adapted to, `site`. Letter case is ignored."""
        return site is not None and site.casefold() in self._validated_sites

    def decode_image(self, image: bytes) -> Pixels:
        """Return the pixels of the file content `image` at the model's input size."""
        return decode_image(image, self.spec.recipe.encoder.image_size)

    def run_inference(self, pixels: Pixels) -> InferenceOutput:
        """Run the network on `pixels`, and return its logits and embedding."""
        logits, embedding = self._session.run(["logits", "embedding"], {"pixels": pixels[None]})
        return InferenceOutput(pixels, logits[0], embedding[0])

    def compute_embedding(self, pixels: Pixels) -> Floats:
        return self.run_inference(pixels).embedding

    def postprocess_output(self, output: InferenceOutput, site: str | None = None) -> Prediction:
        """Return the prediction for `site`. One that needs review keeps its scores, and has no labels."""
        return self.apply_site_model(output, self.get_site_model(site), self.is_site_validated(site))

    def apply_site_model(
        self, output: InferenceOutput, site_model: SiteModel | None, site_validated: bool = True
    ) -> Prediction:
        """Return the prediction of `site_model`, which need not be in the version, or of the base model."""
        if site_model:
            spec, classifier = site_model.spec, site_model.classifier
            scores = site_model.compute_scores(output.logits, output.embedding)
            reason = self.input_filter.find_review_reason(output, classifier.domain)
            if reason in (None, ReviewReason.UNFAMILIAR) and classifier.is_unlabelable(output.embedding):
                reason = ReviewReason.UNLABELABLE
        else:
            spec, scores = self.spec, self.spec.compute_scores(output.logits)
            reason = self.input_filter.find_review_reason(output)
        predicted_labels = list_findings(spec, scores)
        if not reason and not predicted_labels:
            reason = ReviewReason.NO_FINDING
        return Prediction(
            labels=[] if reason else predicted_labels,
            scores=dict(zip(spec.labels, scores.tolist(), strict=True)),
            not_assessed=list(spec.not_assessed),
            needs_review=reason is not None,
            review_reason=reason.value if reason else None,
            site_validated=site_validated,
        )
