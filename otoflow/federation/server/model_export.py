"""Export of a finished run as a model directory, which is reported and registered like a central model."""

from pathlib import Path

from otoflow.evaluation.report import publish_evidence
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.federation.statistics import evaluation_statistics
from otoflow.model.directory import HISTORY_FILE, ModelDirectory
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.model.reference_profile import REFERENCE_FILE, DriftReference
from otoflow.monitoring.reference_builder import write_private_reference
from otoflow.networks.head_export import save_frozen_network
from otoflow.storage.store import Store


def write_version(store: Store, run: str, output_directory: Path) -> ModelDirectory:
    """Write the model of `run` to `output_directory`, and return it.

    It is post-processing of the sites' releases, so it has no further privacy cost.
    """
    checkpoint = FederatedCheckpoint.load_finished(store, run)
    plan = checkpoint.plan
    metadata = checkpoint.metadata
    network = checkpoint.network
    assert metadata.spec
    if network.encoder is None:
        save_frozen_network(plan.recipe, network, output_directory)
    else:
        from otoflow.networks.keras_conversion import save_fine_tuned_network

        save_fine_tuned_network(plan.recipe, network, output_directory)
    (output_directory / HISTORY_FILE).write_bytes(
        TrainingHistory(step="round", curves=metadata.curves).to_json()
    )

    sums_by_site = checkpoint.get_site_arrays("assessment")
    references = {
        site: (sums["reference"], plan.statistic_noise["reference"]) for site, sums in sums_by_site.items()
    }
    model = write_private_reference(
        ModelDirectory.write_manifest(output_directory, metadata.spec), references
    )
    not_assessed = {site: profile.not_assessed for site, profile in metadata.profiles.items()}
    evidence = evaluation_statistics.compute_evaluation_results(
        plan, metadata.labels, sums_by_site, not_assessed
    )
    evidence = evidence.replace(
        site_rounds=dict.fromkeys(metadata.first_model_sites, (0, 0)) | metadata.site_rounds
    )
    if plan.private and metadata.first and not metadata.first.privacy:
        caveat = " It started from a model trained without privacy, whose own data the ε does not cover."
        evidence = evidence.replace(method=evidence.method + caveat)
    validated_sites = model.read_document(DriftReference, REFERENCE_FILE).list_validated_sites()
    small_sites = [site for site in sums_by_site if site not in validated_sites]
    if small_sites:
        caveat = (
            " Too few patients for a domain of their own, so images can need review until the site runs "
            f"`otoflow adapt`: {', '.join(small_sites)}."
        )
        evidence = evidence.replace(method=evidence.method + caveat)
    comparison = evaluation_statistics.measure_paired_comparison(
        metadata.spec, metadata.champion, checkpoint.prevalence
    ).compare_noised_sums(
        {
            site: (sums["comparison"], plan.statistic_noise["comparison"])
            for site, sums in sums_by_site.items()
        }
    )
    if metadata.champion is None:
        return publish_evidence(model, evidence.replace(over_prior=comparison))
    # A site's test units are held out from every federated model, but a central model may have used them.
    held_out = metadata.champion.dataset is None
    return publish_evidence(model, evidence.replace(over_champion=comparison.replace(held_out=held_out)))
