"""Request validation, before any charge or image read. No result depends on a patient's data."""

from otoflow.config.recipe import Recipe
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.encoder_compatibility import get_feature_width, has_same_backbone
from otoflow.federation.protocol.messages import (
    Compatibility,
    SiteRefusalError,
    SiteRequest,
    select_by_key_prefix,
)
from otoflow.federation.protocol.plan import STEPS_BY_KIND, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.model.parameters import NetworkParameters
from otoflow.privacy import accounting
from otoflow.privacy.clipping import Array, Arrays


def check_policy(plan: Plan, policy: SitePolicy) -> None:
    """Raise a refusal if `plan` exceeds a limit of `policy`."""
    if not plan.private and not policy.allow_no_privacy:
        raise SiteRefusalError("privacy_required")
    max_epsilon = policy.max_run_epsilon
    if (
        plan.rounds > policy.max_rounds
        or plan.federation.steps > policy.max_local_steps
        or (plan.head_rounds < plan.rounds and not policy.allow_whole_network)
        or (
            max_epsilon
            and plan.private
            and plan.cost > accounting.compute_mu_squared(max_epsilon, policy.delta)
        )
    ):
        raise SiteRefusalError("outside_policy")


def check_compatibility(request: SiteRequest, taxonomy_fingerprint: str) -> None:
    """Raise a refusal if the request's preprocessing, encoder or taxonomy differs from the site's.

    `taxonomy_fingerprint` is the fingerprint of the taxonomy with which the site's labels were read.
    """
    try:
        local_compatibility = Compatibility.from_plan(request.plan)
    except OtoflowError:
        raise SiteRefusalError("backbone_mismatch") from None
    if request.compatibility.preprocessing != local_compatibility.preprocessing:
        raise SiteRefusalError("preprocessing_mismatch")
    if request.compatibility.encoder != local_compatibility.encoder:
        raise SiteRefusalError("backbone_mismatch")
    if request.plan.taxonomy.compute_fingerprint() != taxonomy_fingerprint:
        raise SiteRefusalError("taxonomy_mismatch")


def check_arrays(request: SiteRequest, arrays: Arrays, basis: Array | None) -> None:
    """Raise a refusal if the task, or a shape in `arrays` or `basis`, does not match the plan.

    A later failure would occur only if the site had images, and so would reveal that.
    """
    task, recipe = request.task, request.plan.recipe
    width = get_feature_width(recipe)
    shapes = _get_shapes(arrays)
    is_valid = basis is None or (basis.ndim == 2 and len(basis) == width)
    is_valid &= len(set(task.labels) & set(request.plan.taxonomy.ids)) == len(task.labels)
    is_valid &= task.step in STEPS_BY_KIND[request.plan.kind]
    match task.step:
        case "census" if request.plan.kind == "training":
            is_valid &= shapes.get("offset") == (width,)
        case "round":
            is_valid &= (
                shapes.get("scale") == shapes.get("offset") == (width,)
                and len(shapes.get("weights", ())) == 1
            )
            is_valid &= bool(task.labels) and 0 < task.round <= request.plan.rounds
            if is_valid and task.round <= request.plan.head_rounds:
                input_width = width if basis is None or recipe.head.hidden_units else basis.shape[1]
                blank_network = NetworkParameters.create_untrained(recipe, input_width, len(task.labels))
                is_valid &= shapes["weights"] == blank_network.flatten_weights(None).shape
        case "calibration":
            is_valid &= _has_network_shapes(arrays, recipe, len(task.labels))
        case "assessment":
            is_valid &= "challenger" in task.models and task.models["challenger"].recipe == recipe
            for role, spec in task.models.items():
                is_valid &= has_same_backbone(spec.recipe, recipe)
                is_valid &= set(spec.labels) <= set(spec.taxonomy.ids)
                if role == "challenger" and request.plan.kind == "training":
                    is_valid &= shapes.get("prevalence") == (len(spec.labels),)
                is_valid &= _has_network_shapes(
                    select_by_key_prefix(role, arrays), spec.recipe, len(spec.labels)
                )
    if not is_valid:
        raise SiteRefusalError("bad_request")


def _get_shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in arrays.items()}


def _has_network_shapes(arrays: Arrays, recipe: Recipe, labels: int) -> bool:
    shapes = _get_shapes(arrays)
    if "encoder" in shapes and len(shapes.pop("encoder")) != 1:
        return False
    shapes.pop("statistics", None)
    return labels > 0 and shapes == _get_shapes(
        NetworkParameters.create_untrained(recipe, get_feature_width(recipe), labels).to_arrays()
    )
