"""Builds a model's reference from sums of summary vectors, exact or noised."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from otoflow.array_types import Floats
from otoflow.model.cosine_domain import SiteMean, fit_cosine_domain, select_usable_means
from otoflow.model.directory import ModelDirectory
from otoflow.model.domain import MIN_GROUP_COUNT, Domain, TooFewGroupsError
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import DEFAULT_IN_DISTRIBUTION_SCORE
from otoflow.model.mucosa_discriminant import MucosaDiscriminant
from otoflow.model.predictor import Predictor
from otoflow.model.reference_profile import (
    EAR_SKETCH_VARIANCE,
    REFERENCE_FILE,
    SMALL_SITES_NAME,
    DriftProfile,
    DriftReference,
    InDistributionScorer,
)
from otoflow.model.summary_features import (
    SIGNATURE_GAINS,
    SummaryFeatureExtractor,
    embed_mucosa_images,
    embed_ood_images,
    fit_pattern_projection,
)
from otoflow.storage.store import write_atomically

SiteFeatureSums = Mapping[str, tuple[Floats, float]]
"""For each site: the sum over its ears of their mean summary vector, and the noise's standard deviation."""

_RIDGE = 0.005
"""Axes with more than this fraction of the out-of-distribution images' total variance are discounted."""
_IN_DISTRIBUTION_SCORE_SPREAD = 0.4
"""The typical distance of in-distribution scores from neutral. Noise this large halves their weight."""


def write_reference(
    model: ModelDirectory,
    inference_outputs: Iterable[tuple[str, str, InferenceOutput]],
    ood_embeddings: Floats | None = None,
    domains: Mapping[str, Domain] | None = None,
) -> ModelDirectory:
    """Add a reference to a calibrated model, and return the updated model directory.

    Args:
        inference_outputs: (site, group, output) for each image. Each group counts once.
        ood_embeddings: The embeddings of the out-of-distribution images. Computed if None.
        domains: The familiar domain of each source.
    """
    ood_embeddings = compute_ood_embeddings(model) if ood_embeddings is None else ood_embeddings
    feature_extractor = SummaryFeatureExtractor.from_ood_embeddings(model.spec, ood_embeddings)
    totals: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(feature_extractor.size, np.float32))
    frame_counts: Counter[tuple[str, str]] = Counter()
    for site, group, inference_output in inference_outputs:
        totals[site, group] += feature_extractor.compute_signature(inference_output)
        frame_counts[site, group] += 1
    profile_names = pool_small_sites(totals)
    sums: dict[str, Floats] = defaultdict(lambda: np.zeros(feature_extractor.size))
    for (site, group), total in totals.items():
        if site in profile_names:
            sums[profile_names[site]] += total / frame_counts[site, group]
    reference = build_reference(
        feature_extractor, ood_embeddings, {site: (total, 0) for site, total in sums.items()}
    )
    return _save_reference(model, reference.replace(domains=domains or {}))


def pool_small_sites(site_groups: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the name under which each site is described, from (site, group) pairs.

    Sites with under MIN_GROUP_COUNT groups share SMALL_SITES. If the pool is too small, it is left out.
    """
    pairs = set(site_groups)
    counts = Counter(site for site, _ in pairs)
    profile_names = {site: site for site, count in counts.items() if count >= MIN_GROUP_COUNT}
    if len({group for site, group in pairs if site not in profile_names}) >= MIN_GROUP_COUNT:
        return dict.fromkeys(counts, SMALL_SITES_NAME) | profile_names
    return profile_names


def write_private_reference(model: ModelDirectory, sums: SiteFeatureSums) -> ModelDirectory:
    """Add a reference from the sites' released `sums`, and return the updated model directory.

    This is post-processing, and spends no privacy budget.
    """
    embed = Predictor(model).compute_embedding
    ood_embeddings = embed_ood_images(model.spec, embed)
    feature_extractor = SummaryFeatureExtractor.from_ood_embeddings(
        model.spec, ood_embeddings, fit_pattern_projection(model.spec, embed)
    )
    return _save_reference(
        model,
        build_reference(feature_extractor, ood_embeddings, sums, embed_mucosa_images(model.spec, embed)),
    )


def build_reference(
    feature_extractor: SummaryFeatureExtractor,
    ood_embeddings: Floats,
    sums: SiteFeatureSums,
    mucosa: Floats | None = None,
) -> DriftReference:
    """Return the reference of the sites in `sums`.

    Args:
        ood_embeddings: The embeddings from which `feature_extractor` was fitted.
        mucosa_embeddings: The embeddings of generated mucosa images.
    """
    sites = {}
    means = []
    for site, (total, noise_stddev) in _pool_small_sums(sums).items():
        parts = feature_extractor.split_signature(np.asarray(total))
        group_count = _get_group_count(total)
        sites[site] = _create_profile(feature_extractor, parts, group_count, noise_stddev)
        means.append(
            SiteMean(
                parts["direction"] / group_count,
                group_count,
                noise_stddev / group_count / SIGNATURE_GAINS["direction"],
            )
        )
    profiles = list(sites.values())
    projection = feature_extractor.pattern_projection
    if not sites:
        scorer = InDistributionScorer(
            weights=[0] * len(feature_extractor.centre), offset=DEFAULT_IN_DISTRIBUTION_SCORE, usual=1
        )
    elif projection:
        sketches = np.array([profile.sketch for profile in profiles])
        ood_sketches = np.array([feature_extractor.compute_sketch(embedding) for embedding in ood_embeddings])
        scorer = _fit_in_distribution_discriminant(profiles, sketches, ood_sketches)
        weights = feature_extractor.expand_sketch_weights(np.array(scorer.weights))
        scorer = scorer.replace(weights=weights.tolist())
    else:
        scorer = _fit_in_distribution_discriminant(
            profiles,
            np.array([mean.vector for mean in means]),
            feature_extractor.compute_direction(ood_embeddings),
        )
    domain = fit_cosine_domain(projection, means) if projection else None
    if domain and mucosa is not None:
        domain = domain.replace(mucosa=_fit_sketch_discriminants(feature_extractor, profiles, mucosa))
    return DriftReference(
        centre=_round_values(feature_extractor.centre),
        scale=_round_values(feature_extractor.scale),
        likeness=scorer,
        sites=sites,
        federated_domain=domain,
    )


def _fit_sketch_discriminants(
    feature_extractor: SummaryFeatureExtractor, profiles: Sequence[DriftProfile], mucosa: Floats
) -> tuple[MucosaDiscriminant, ...]:
    sketches = np.array([feature_extractor.compute_sketch(embedding) for embedding in mucosa])
    means = select_usable_means([profile.get_mean_sketch() for profile in profiles])
    return tuple(MucosaDiscriminant.fit_to_sketch(mean.vector, mean.noise_stddev, sketches) for mean in means)


def _get_group_count(total: Floats) -> float:
    return round(float(total[0]) / SIGNATURE_GAINS["count"], 3)


def _pool_small_sums(sums: SiteFeatureSums) -> SiteFeatureSums:
    """Pool the sites whose count is under MIN_GROUP_COUNT or within two standard deviations of zero."""

    def is_large(total: Floats, noise_stddev: float) -> bool:
        return _get_group_count(total) >= max(MIN_GROUP_COUNT, 2 * noise_stddev / SIGNATURE_GAINS["count"])

    large_sites = {site: release for site, release in sums.items() if is_large(*release)}
    small_sites = [release for site, release in sums.items() if site not in large_sites]
    if small_sites:
        totals, noise_stddevs = zip(*small_sites, strict=True)
        pooled = (np.sum(totals, 0), math.hypot(*noise_stddevs))
        if is_large(*pooled):
            large_sites[SMALL_SITES_NAME] = pooled
    return large_sites


def build_profile(
    feature_extractor: SummaryFeatureExtractor,
    inference_outputs: Sequence[InferenceOutput],
    groups: Sequence[str],
) -> DriftProfile:
    """Return one site's drift profile. `groups` names each output's group, and each group counts once.

    Raises:
        TooFewGroupsError: `groups` has fewer than MIN_GROUP_COUNT distinct values.
    """
    frame_counts = Counter(groups)
    if len(frame_counts) < MIN_GROUP_COUNT:
        raise TooFewGroupsError(
            f"a drift profile needs images of {MIN_GROUP_COUNT} patients or groups, and there are "
            f"{len(frame_counts)}; add images"
        )
    total = np.zeros(feature_extractor.size)
    for inference_output, group in zip(inference_outputs, groups, strict=True):
        total += feature_extractor.compute_signature(inference_output) / frame_counts[group]
    return _create_profile(feature_extractor, feature_extractor.split_signature(total), len(frame_counts), 0)


def _create_profile(
    feature_extractor: SummaryFeatureExtractor, sums: Mapping[str, Floats], group_count: float, sigma: float
) -> DriftProfile:
    rates = sums["findings"].clip(0, group_count) / group_count
    return DriftProfile(
        ears=group_count,
        noise=sigma / group_count,
        sketch=_round_values(sums["sketch"] / group_count),
        quality=_round_values(sums["quality"] / group_count),
        findings=dict(zip(feature_extractor.spec.labels, _round_values(rates), strict=True)),
    )


def _fit_in_distribution_discriminant(
    sites: list[DriftProfile], directions: Floats, ood_directions: Floats
) -> InDistributionScorer:
    """Return Fisher's discriminant of a site's mean against out-of-distribution images, averaged over
    sites.
    """
    ear_counts, noise = np.array([(site.ears, site.noise) for site in sites]).T
    site_weights = 1 / (
        0.02**2 + noise**2 + 0.01 / ear_counts
    )  # Weights are equal unless a site is small or noisy.
    site_weights /= site_weights.sum()
    ood_mean = ood_directions.mean(0)
    _, singular_values, axes = np.linalg.svd(ood_directions - ood_mean, full_matrices=False)
    discount = singular_values**2 / (singular_values**2 + _RIDGE * (singular_values**2).sum() + 1e-12)
    sketches = np.array([site.sketch for site in sites])

    def evaluate_discriminant(mixture_weights: Floats) -> float:
        """Return the discriminant of a mixture of sites, at the mixture's true mean."""
        mean_direction = mixture_weights @ directions
        noise_power = mixture_weights**2 @ noise**2
        squared_norm = _estimate_squared_norm(
            mean_direction, mixture_weights @ sketches, noise_power
        ) - EAR_SKETCH_VARIANCE * (mixture_weights**2 @ (1 / ear_counts))
        discounted = discount @ (
            (axes @ (mean_direction - ood_mean)) ** 2 - noise_power / SIGNATURE_GAINS["direction"] ** 2
        )
        return float(np.clip(squared_norm + ood_mean @ (ood_mean - 2 * mean_direction) - discounted, 0.15, 1))

    single_site_score = float(
        site_weights @ [evaluate_discriminant(one_hot) for one_hot in np.eye(len(sites))]
    )
    offset = site_weights @ directions - ood_mean
    relative_error = np.sqrt(site_weights**2 @ noise**2) / SIGNATURE_GAINS["direction"] / single_site_score
    shrinkage = 1 / (1 + (relative_error / _IN_DISTRIBUTION_SCORE_SPREAD) ** 2)
    weights = (offset - (discount * (axes @ offset)) @ axes) * shrinkage / single_site_score
    neutral_offset = (1 - shrinkage) * DEFAULT_IN_DISTRIBUTION_SCORE
    typical_score = shrinkage * min(1, evaluate_discriminant(site_weights) / single_site_score) + (
        1 - shrinkage
    )
    return InDistributionScorer(
        weights=_round_values(weights), offset=neutral_offset - weights @ ood_mean, usual=typical_score
    )


def _estimate_squared_norm(direction: Floats, sketch: Floats, noise_power: float) -> float:
    """Return an inverse-variance estimate of a mean's squared norm.

    Noise in thousands of coordinates obscures the norm, though not the direction. A sketch has few
    coordinates.
    """
    estimates = [1 - EAR_SKETCH_VARIANCE]
    variances = [0.1**2]
    for vector, part, base_stddev in ((direction, "direction", 0.001), (sketch, "sketch", 0.05)):
        power = noise_power / SIGNATURE_GAINS[part] ** 2
        estimates.append(vector @ vector - len(vector) * power)
        variances.append(base_stddev**2 + 2 * len(vector) * power**2 + 4 * power)
    return float(np.average(estimates, weights=1 / np.array(variances)))


def compute_ood_embeddings(model: ModelDirectory) -> Floats:
    """Return the embeddings of the out-of-distribution images, [N, D]."""
    return embed_ood_images(model.spec, Predictor(model).compute_embedding)


def _save_reference(model: ModelDirectory, reference: DriftReference) -> ModelDirectory:
    write_atomically(model.path / REFERENCE_FILE, reference.to_json())
    return ModelDirectory.write_manifest(model.path, model.spec)


def _round_values(values: Floats) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values)
