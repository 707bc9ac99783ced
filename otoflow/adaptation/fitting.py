"""From a site's labelled images to its adaptation, with evidence from nested cross-validation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, compress

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from otoflow import progress
from otoflow.adaptation.heads import fit_heads, fit_score_shift, fit_unlabelable_head
from otoflow.array_types import Floats
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import Sample, build_target_matrix
from otoflow.errors import OtoflowError
from otoflow.evaluation.answers import count_answers
from otoflow.evaluation.evaluate import compare_on_samples
from otoflow.evaluation.paired_comparison import ModelPairing
from otoflow.evaluation.results import compute_evaluation_result
from otoflow.model.adaptation import Adaptation, AnswerCounts, SiteClassifier, SiteModel
from otoflow.model.domain import fit_domain
from otoflow.model.evaluation_results import EvaluationResult, Evidence
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.predictor import Prediction, Predictor
from otoflow.model.spec import MIN_LABEL_GROUP_COUNT, Decision, ModelSpec
from otoflow.model.summary_features import embed_mucosa_images
from otoflow.monitoring.reference_builder import build_profile
from otoflow.parallel import limit_blas_threads
from otoflow.training.label_selection import find_learnable_labels

MIN_SITE_GROUP_COUNT = 20
MAX_IMAGE_COUNT = 2000
FOLD_COUNT = 5
EVALUATION_METHOD = (
    f"Nested {FOLD_COUNT}-fold cross-validation by patient or group: each image was answered by heads, "
    "calibration, thresholds and a domain that were fitted without its group."
)
_EPSILON = 1e-9


class InsufficientDataError(OtoflowError):
    """A site's labelled images are too few, or too uniform, to adapt to."""


@dataclass(frozen=True)
class _SiteImages:
    samples: Sequence[Sample]
    outputs: Sequence[InferenceOutput]

    def select_rows(self, mask: NDArray[np.bool_]) -> _SiteImages:
        return _SiteImages(list(compress(self.samples, mask)), list(compress(self.outputs, mask)))

    @cached_property
    def groups(self) -> NDArray[np.str_]:
        return _get_groups(self.samples)

    @cached_property
    def embeddings(self) -> Floats:
        return np.array([output.embedding for output in self.outputs])

    @cached_property
    def logits(self) -> Floats:
        return np.array([output.logits for output in self.outputs], np.float64)


def check_samples(samples: Sequence[Sample], taxonomy: Taxonomy) -> None:
    """Raise OtoflowError unless `samples` are within the limits and suffice to fit at least one head."""
    if len(samples) > MAX_IMAGE_COUNT:
        raise OtoflowError(
            f"an adaptation takes at most {MAX_IMAGE_COUNT} images, and there are {len(samples)}; give "
            "fewer, or train on all of them with `otoflow run`"
        )
    is_unlabelable = _find_unlabelable(samples, taxonomy)
    group_count = len(set(_get_groups(samples)[~is_unlabelable]))
    if group_count < MIN_SITE_GROUP_COUNT:
        raise InsufficientDataError(
            f"too little data: an adaptation needs labelled ears of at least {MIN_SITE_GROUP_COUNT} "
            f"patients or groups, and there are {group_count}; label about 50 different ears"
        )
    if not _find_candidate_labels(samples, taxonomy) and not _can_detect_unlabelable(samples, taxonomy):
        raise InsufficientDataError(
            f"too little data: no label is present in {MIN_LABEL_GROUP_COUNT} patients or groups and "
            "absent in as many; add both normal ears and ears with the findings that the site sees"
        )


@limit_blas_threads()
def fit_adaptation(
    predictor: Predictor,
    site: str,
    samples: Sequence[Sample],
    outputs: Sequence[InferenceOutput],
    *,
    dataset: str | None = None,
    synthetic: bool = False,
) -> Adaptation:
    """Fit the adaptation of `site` to the base model of `predictor`, ignoring any that it already has.

    Args:
        predictor: The version to adapt.
        site: The site's name.
        samples: The site's labelled images. Their splits are ignored.
        outputs: The result of `predictor.run_inference` for each sample.
        dataset: The id of the stored data set that holds `samples`, if there is one.
        synthetic: Whether any of the images were generated.
    """
    base_spec, taxonomy = predictor.spec, predictor.spec.taxonomy
    check_samples(samples, taxonomy)
    images = _SiteImages([sample.replace(source=site) for sample in samples], outputs)
    labels = _find_candidate_labels(samples, taxonomy)
    detect_unlabelable = _can_detect_unlabelable(samples, taxonomy)

    mucosa_embeddings = embed_mucosa_images(base_spec, predictor.compute_embedding)

    folds = _assign_folds(samples)
    held_out: dict[int, tuple[Prediction, ModelSpec]] = {}
    for fold in progress.track_progress(range(FOLD_COUNT), "Cross-validating", FOLD_COUNT):
        fold_model = _fit_site_model(
            base_spec, images.select_rows(folds != fold), labels, detect_unlabelable, mucosa_embeddings
        )
        for row in np.flatnonzero(folds == fold).tolist():
            held_out[row] = predictor.apply_site_model(outputs[row], fold_model), fold_model.spec
    site_model = _fit_site_model(base_spec, images, labels, detect_unlabelable, mucosa_embeddings)

    is_ear = ~_find_unlabelable(samples, taxonomy)
    ears = images.select_rows(is_ear)
    spec = site_model.spec
    predictions = [held_out[row][0] for row in range(len(samples))]
    scores = np.array([_align_scores(*held_out[row], spec) for row in np.flatnonzero(is_ear).tolist()])
    base_scores = base_spec.compute_scores(ears.logits)
    group_labels = {(sample.group, label) for sample in samples for label in sample.present}
    profile = None
    if predictor.reference:
        profile = build_profile(
            predictor.reference.create_feature_extractor(base_spec), ears.outputs, ears.groups.tolist()
        )
    return Adaptation(
        **{name: getattr(site_model.classifier, name) for name in SiteClassifier.model_fields},
        site=site,
        dataset=dataset,
        synthetic=synthetic,
        profile=profile,
        before=_summarise_base_model(site_model, ears.samples, base_scores),
        evidence=_build_evidence(
            site_model, ears.samples, list(compress(predictions, is_ear)), scores, base_scores
        ),
        answers_before=_count_answers(
            base_spec, samples, [predictor.postprocess_output(output) for output in outputs]
        ),
        answers_after=_count_answers(spec, samples, predictions),
        positive_group_counts=dict(sorted(Counter(label for _, label in group_labels).items())),
    )


def _fit_site_model(
    base_spec: ModelSpec, images: _SiteImages, labels: Sequence[str], detect_unlabelable: bool, mucosa: Floats
) -> SiteModel:
    is_unlabelable = _find_unlabelable(images.samples, base_spec.taxonomy)
    ears = images.select_rows(~is_unlabelable)
    base_scores, ear_targets = (
        base_spec.compute_scores(ears.logits),
        build_target_matrix(ears.samples, labels),
    )
    heads = fit_heads(base_spec, labels, ears.embeddings, base_scores, ear_targets, ears.groups)
    shifts = {
        label: fit_score_shift(scores, build_target_matrix(ears.samples, [label])[:, 0], ears.groups)
        for label, scores in zip(base_spec.labels, base_scores.T, strict=True)
        if label not in heads and base_spec.recipe.output == "sigmoid"
    }
    assessed = {*base_spec.labels, *heads}
    pairs: set[tuple[str, str]] = set()
    for sample in ears.samples:
        pairs.update(combinations(sorted(assessed & {*sample.present}), 2))
    unlabelable_head = None
    if detect_unlabelable:
        unlabelable_head = fit_unlabelable_head(images.embeddings, is_unlabelable, images.groups)
    classifier = SiteClassifier(
        heads=heads,
        score_shifts={label: shift for label, shift in shifts.items() if shift},
        unlabelable=unlabelable_head,
        domain=fit_domain(ears.embeddings, ears.groups.tolist(), mucosa),
        seen_together=tuple(sorted(pairs)),
    )
    return SiteModel(base_spec, classifier)


def _get_groups(samples: Sequence[Sample]) -> NDArray[np.str_]:
    return np.array([sample.group for sample in samples])


def _find_unlabelable(samples: Sequence[Sample], taxonomy: Taxonomy) -> NDArray[np.bool_]:
    finding = taxonomy.find_finding("unlabelable")
    return np.array([finding is not None and finding.id in sample.present for sample in samples], bool)


def _can_detect_unlabelable(samples: Sequence[Sample], taxonomy: Taxonomy) -> bool:
    return len(set(_get_groups(samples)[_find_unlabelable(samples, taxonomy)])) >= MIN_LABEL_GROUP_COUNT


def _find_candidate_labels(samples: Sequence[Sample], taxonomy: Taxonomy) -> list[str]:
    ears = list(compress(samples, ~_find_unlabelable(samples, taxonomy)))
    return find_learnable_labels(ears, taxonomy.ids)


def _assign_folds(samples: Sequence[Sample]) -> NDArray[np.integer]:
    """Return each sample's fold. Groups are stratified by their rarest label."""
    counts = Counter(label for sample in samples for label in sample.present)
    strata: dict[str, tuple[int, str]] = {}
    for sample in samples:
        rarest = min(((counts[label], label) for label in sample.present), default=(len(samples), ""))
        strata[sample.group] = min(rarest, strata.get(sample.group, rarest))
    ordered_groups = sorted(strata, key=lambda group: (strata[group], group))
    folds = {group: index % FOLD_COUNT for index, group in enumerate(ordered_groups)}
    return np.array([folds[sample.group] for sample in samples])


def _align_scores(prediction: Prediction, fold_spec: ModelSpec, spec: ModelSpec) -> list[float]:
    """Return a fold's scores for the labels of `spec`, shifted to decide as the fold's thresholds did."""
    scores = []
    for label, decision in spec.decisions.items():
        score = prediction.scores.get(label, 0)
        if label in fold_spec.decisions and spec.recipe.output == "sigmoid":
            values = [score, fold_spec.decisions[label].threshold, decision.threshold]
            score_logit, fold_threshold, threshold = logit(np.clip(values, _EPSILON, 1 - _EPSILON))
            score = expit(score_logit - fold_threshold + threshold)
        scores.append(score)
    return scores


def _build_evidence(
    site_model: SiteModel,
    samples: Sequence[Sample],
    predictions: Sequence[Prediction],
    scores: Floats,
    base_scores: Floats,
) -> Evidence:
    spec = site_model.spec
    served = np.array([[label in prediction.labels for label in spec.labels] for prediction in predictions])
    result = _remove_histograms(compute_evaluation_result(spec, samples, scores, served))
    prevalence = (build_target_matrix(samples, spec.labels) == 1).mean(0)
    return Evidence(
        overall=result,
        sources={samples[0].source: result},
        method=EVALUATION_METHOD,
        over_prior=compare_on_samples(ModelPairing.with_prior(spec, prevalence), samples, scores),
        over_champion=compare_on_samples(
            ModelPairing.with_champion(spec, site_model.base_spec), samples, scores, base_scores
        ),
    )


def _summarise_base_model(
    site_model: SiteModel, samples: Sequence[Sample], base_scores: Floats
) -> EvaluationResult:
    """Return the base model's metrics over the site's labels. Its recall of a new label is zero."""
    base_spec = site_model.base_spec
    decisions = dict.fromkeys(site_model.spec.labels, Decision()) | base_spec.decisions
    scores = np.pad(base_scores, ((0, 0), (0, len(decisions) - len(base_spec.labels))))
    return _remove_histograms(
        compute_evaluation_result(base_spec.replace(decisions=decisions), samples, scores)
    )


def _remove_histograms(result: EvaluationResult) -> EvaluationResult:
    """Drop the score histograms, whose bins hold single images at this sample size."""
    labels = {
        label: label_result.replace(present_scores=(), absent_scores=())
        for label, label_result in result.labels.items()
    }
    return result.replace(labels=labels)


def _count_answers(
    spec: ModelSpec, samples: Sequence[Sample], predictions: Sequence[Prediction]
) -> AnswerCounts:
    is_unlabelable = _find_unlabelable(samples, spec.taxonomy)
    ears = count_answers(
        spec, list(compress(samples, ~is_unlabelable)), list(compress(predictions, ~is_unlabelable))
    )
    return AnswerCounts(
        images=ears.images,
        needs_review=ears.needs_review,
        abnormal_images=ears.abnormal_images,
        abnormal_reported_normal=ears.abnormal_reported_normal,
        unlabelable_images=len(samples) - ears.images,
        unlabelable_reviewed=sum(
            prediction.needs_review for prediction in compress(predictions, is_unlabelable)
        ),
    )
