"""Charged runs that train nothing: federated statistics, and the evaluation of a version at the sites.

Each has one release. A repeated request gets the same reply, so neither needs a checkpoint.
"""

from collections.abc import Mapping

from otoflow import progress
from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.messages import Task, add_key_prefix
from otoflow.federation.server.admission import reserve_at_sites, wait_for_approval
from otoflow.federation.server.initialization import find_training_sites, read_network
from otoflow.federation.server.site_connection import SiteConnection, StepRequest
from otoflow.federation.statistics import count_statistics, evaluation_statistics
from otoflow.images.decode import PREPROCESSING_VERSION
from otoflow.model.directory import ADAPTATIONS_FILE, ModelDirectory
from otoflow.model.evaluation_results import Evidence
from otoflow.model.spec import ModelSpec
from otoflow.privacy.clipping import Arrays


def query_statistics(connection: SiteConnection) -> count_statistics.CountStatistics:
    """Return noised counts over all splits of the cohorts whose budget covers the plan."""
    request = StepRequest(Task(step="census"), shapes=count_statistics.get_shapes(connection.plan))
    sums_by_site = _request_release(
        connection, dict.fromkeys(connection.plan.sites, request), "Counting at the sites"
    )
    return count_statistics.combine_counts(connection.plan, sums_by_site, connection.profiles)


def check_evaluable(spec: ModelSpec, taxonomy: Taxonomy) -> None:
    """Raise unless sites whose labels follow `taxonomy` can score the model."""
    if spec.preprocessing != PREPROCESSING_VERSION:
        raise OtoflowError(
            f"the model needs preprocessing version {spec.preprocessing}, and this release has version "
            f"{PREPROCESSING_VERSION}; upgrade otoflow"
        )
    if unknown_labels := [label for label in spec.labels if label not in taxonomy.ids]:
        raise OtoflowError(
            f"the sites' taxonomy lacks the model's labels {', '.join(unknown_labels)}; give the taxonomy "
            "that the model and the sites use with --taxonomy"
        )


def query_evaluation(connection: SiteConnection, model: ModelDirectory) -> Evidence:
    """Return the results of `model` on each training site's test split, and on all splits of other sites."""
    plan, spec = connection.plan, model.spec
    arrays = add_key_prefix("challenger", read_network(model).to_arrays())
    shapes = evaluation_statistics.get_shapes(len(spec.labels), plan.private)
    training_sites = find_training_sites(model)
    requests = {
        site: StepRequest(
            Task(step="assessment", models={"challenger": spec}, all_splits=site not in training_sites),
            arrays,
            shapes,
        )
        for site in plan.sites
    }
    sums_by_site = _request_release(connection, requests, "Testing at the sites")
    not_assessed = {site: connection.profiles[site].not_assessed for site in sums_by_site}
    sentences = [
        f"Site {site} {'scored all its splits' if request.task.all_splits else 'scored its test split'}."
        for site, request in requests.items()
        if site in sums_by_site
    ]
    if spec.dataset:
        sentences.append("The version was trained centrally, so a site cannot exclude its training images.")
    if ADAPTATIONS_FILE in spec.files:
        sentences.append("The version's site adaptations were not applied.")
    sentences.append("Findings count whether or not the image would be flagged for review.")
    return evaluation_statistics.compute_evaluation_results(
        plan, spec.labels, sums_by_site, not_assessed, " ".join(sentences)
    )


def _request_release(
    connection: SiteConnection, requests: Mapping[str, StepRequest], description: str
) -> dict[str, Arrays]:
    wait_for_approval(connection)
    reserve_at_sites(connection)
    with progress.report_step(description):
        replies = connection.send_requests(requests)
    connection.require_all_sites(requests, replies, f"the {connection.plan.kind} request")
    return replies
