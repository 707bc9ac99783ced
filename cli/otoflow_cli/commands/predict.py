import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import otoflow_api
from otoflow_api.prediction import warn_about_site
from otoflow_cli.options import Json
from otoflow_cli.terminal import escape_control_characters, print_note

if TYPE_CHECKING:
    from otoflow.model.prediction import Prediction

ModelOption = Annotated[str, typer.Option(help="champion, challenger, a version's number or a directory.")]


def predict(
    images: Annotated[
        list[Path],
        typer.Argument(
            metavar="IMAGE_OR_FOLDER...", exists=True, help="Images and clips, or directories of them."
        ),
    ],
    model: ModelOption = "champion",
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="The site that took the images, for its adaptation.")
    ] = None,
    exam: Annotated[
        bool, typer.Option("--exam", help="Give one answer for each directory's stills, as one ear.")
    ] = False,
    laterality: Annotated[
        str | None, typer.Option(metavar="left|right", help="The ear. DICOM files may name it themselves.")
    ] = None,
    heat_maps: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", file_okay=False, help="Write each finding's heat map here."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the findings for each image or clip.

    An unreadable file is reported on standard error, and makes the exit status 1.
    """
    from otoflow_serving.process_tuning import begin_startup, finish_startup

    begin_startup()
    from otoflow.model.batch_prediction import list_exams, predict_exams
    from otoflow.model.explanation import Explainer

    predictor = otoflow_api.load_model(model)
    finish_startup()
    warn_about_site(predictor, site)
    listing = list_exams(images, group_stills=exam)
    for path, reason in listing.skipped:
        print_note(f"skipped: {path}: {reason}")
    explainer = Explainer(predictor) if heat_maps else None
    has_failed = False
    for local_exam, result in predict_exams(predictor, listing.exams, site, laterality):
        if isinstance(result, str):
            has_failed = True
            print_note(f"error: {local_exam.path}: {result}")
            continue
        for path, reason in local_exam.list_unreadable_files(result.prediction):
            has_failed = True
            print_note(f"error: {path}: {reason}")
        answer = {"image": local_exam.path} | vars(result.prediction)
        if local_exam.is_group:
            answer["files"] = list(local_exam.readers)
        if explainer and heat_maps:
            answer["heat_maps"] = explainer.save_heat_maps(result, site, local_exam.path, heat_maps)
        if as_json:
            print(json.dumps(answer, default=str))
        else:
            print(escape_control_characters(f"{local_exam.path}: {_format_prediction(result.prediction)}"))
    not_assessed = predictor.get_spec(site).not_assessed
    if not as_json and not_assessed:
        print(f"Not assessed by this model: {', '.join(not_assessed)}")
    if has_failed:
        raise typer.Exit(1)


def _format_prediction(prediction: Prediction) -> str:
    findings = ", ".join(f"{label} {prediction.scores[label]:.2f}" for label in prediction.labels)
    details = [f"{prediction.laterality} ear"] if prediction.laterality else []
    if prediction.exam:
        details.append(f"{len(prediction.exam['frames'])} of {prediction.exam['frame_count']} frames used")
    summary = findings or f"needs review: {prediction.review_reason}"
    return f"{summary} ({', '.join(details)})" if details else summary
