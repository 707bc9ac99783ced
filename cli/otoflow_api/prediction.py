"""Findings for images. This runs in the caller's process, and needs only the base install."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from otoflow.errors import OtoflowError, convert_to_otoflow_errors
from otoflow_api.paths import Address, to_address_list, to_model_reference
from otoflow_api.process import log
from otoflow_api.results import Predictions, Rejected

if TYPE_CHECKING:
    from otoflow.model.predictor import Predictor


def load_model(model: Address | int = "champion") -> "Predictor":
    """Open a model once, for many calls of `predict` or of its own `predict(image_bytes)`.

    Args:
        model: champion, challenger, a version's number or a model's directory.
    """
    from otoflow.model.predictor import Predictor
    from otoflow.registry.lookup import open_model

    with convert_to_otoflow_errors():
        predictor = Predictor(open_model(to_model_reference(model)))
    if predictor.spec.synthetic:
        log.warning("This model was trained on generated images; it says nothing about real ears.")
    return predictor


def predict(
    images: Address | Iterable[Address],
    model: "Address | int | Predictor" = "champion",
    site: str | None = None,
    *,
    exam: bool = False,
    laterality: str | None = None,
    heat_maps: Address | None = None,
) -> Predictions:
    """Return the findings for each image or clip. An unreadable file is listed as rejected, with a warning.

    Args:
        images: Images and clips, or directories of them.
        model: What `load_model` takes, or what it returned.
        site: The site that took the images. Its adaptation answers, if the model has one.
        exam: Give one answer for each directory's stills, as one ear.
        laterality: "left" or "right". DICOM files may name it themselves.
        heat_maps: A directory in which to write each finding's heat map.
    """
    from otoflow.model.batch_prediction import list_exams, predict_exams
    from otoflow.model.explanation import Explainer
    from otoflow.model.predictor import Predictor

    paths = [Path(address).expanduser() for address in to_address_list(images)]
    predictions = Predictions({}, [])

    def reject_file(path: Path, reason: str) -> None:
        log.warning("Set aside %s: %s", path, reason)
        predictions.rejected.append(Rejected(str(path), reason))

    with convert_to_otoflow_errors():
        if missing_path := next((path for path in paths if not path.exists()), None):
            raise OtoflowError(f"{missing_path} does not exist; give image files, or directories of them")
        predictor = model if isinstance(model, Predictor) else load_model(model)
        warn_about_site(predictor, site)
        listing = list_exams(paths, group_stills=exam)
        for path, reason in listing.skipped:
            log.warning("Skipped %s: %s", path, reason)
            predictions.skipped.append(Rejected(str(path), reason))
        explainer = Explainer(predictor) if heat_maps else None
        for local_exam, result in predict_exams(predictor, listing.exams, site, laterality):
            if isinstance(result, str):
                reject_file(local_exam.path, result)
                continue
            for path, reason in local_exam.list_unreadable_files(result.prediction):
                reject_file(path, reason)
            predictions.images[local_exam.path] = result.prediction
            if local_exam.is_group:
                predictions.files[local_exam.path] = list(local_exam.readers)
            if explainer and heat_maps:
                predictions.heat_maps[local_exam.path] = explainer.save_heat_maps(
                    result, site, local_exam.path, Path(heat_maps).expanduser()
                )
    return predictions


def warn_about_site(predictor: "Predictor", site: str | None) -> None:
    """Log a warning if `site` is unknown to the model, or is None while the model has adaptations."""
    adaptation_note = (
        f" It is adapted to: {', '.join(predictor.adapted_sites)}." if predictor.adapted_sites else ""
    )
    if site and not predictor.is_site_validated(site):
        log.warning(
            'This model was neither trained on nor adapted to the site "%s".%s', site, adaptation_note
        )
    elif adaptation_note and not site:
        log.warning("No site was named, so the base model answers.%s", adaptation_note)
