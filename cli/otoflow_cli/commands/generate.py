from pathlib import Path
from typing import Annotated

import typer

from otoflow import progress
from otoflow_cli.terminal import escape_control_characters, show_progress_bars

SITES = ("north", "south")
NEW_SITE = "east"
NEW_SITE_PATIENT_COUNT = 50
SAMPLE_FINDINGS = {
    "healthy": ["normal"],
    "infected": ["acute_otitis_media"],
    "perforated-and-scarred": ["tympanic_perforation", "tympanosclerosis"],
    "tube-and-wax": ["ventilation_tube", "earwax_plug"],
}

PatientCountOption = Annotated[
    int, typer.Option(min=50, max=5000, metavar="N", help="At each training site.")
]


def generate(
    folder: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    patients: PatientCountOption = 60,
) -> None:
    """Generate labelled images of two hospitals to train on and of a third to adapt to, and samples."""
    from otoflow.data.synthetic import CAMERAS, NEW_SITE_PREVALENCE, generate_site, render_ear_image
    from otoflow.storage.store import create_directory_atomically

    with show_progress_bars(), create_directory_atomically(folder) as staging_directory:
        for seed, name in enumerate(progress.track_progress(SITES, "Generating images", len(SITES))):
            generate_site(staging_directory / name, patients, CAMERAS[name], seed)
        generate_site(
            staging_directory / NEW_SITE,
            NEW_SITE_PATIENT_COUNT,
            CAMERAS[NEW_SITE],
            len(SITES),
            NEW_SITE_PREVALENCE,
        )
        new_site_samples = SAMPLE_FINDINGS | {"glue-ear": ["serous_otitis_media"]}
        for directory, camera, samples in (
            (staging_directory / "samples", CAMERAS[SITES[0]], SAMPLE_FINDINGS),
            (staging_directory / f"samples-{NEW_SITE}", CAMERAS[NEW_SITE], new_site_samples),
        ):
            directory.mkdir()
            for ear, (name, findings) in enumerate(samples.items()):
                (directory / f"{name}.jpg").write_bytes(render_ear_image(findings, ear, camera=camera))
    print(
        escape_control_characters(
            f"{folder} now holds {', '.join(SITES)}, {NEW_SITE} and samples. None of it shows a real ear."
        )
    )
