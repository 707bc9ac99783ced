import os
import shlex
import shutil
import sys
from pathlib import Path

import typer

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow_cli.commands.adapt import adapt
from otoflow_cli.commands.evaluate import evaluate
from otoflow_cli.commands.federate import federate
from otoflow_cli.commands.generate import NEW_SITE, SITES, PatientCountOption, generate
from otoflow_cli.commands.predict import predict
from otoflow_cli.commands.privacy import privacy
from otoflow_cli.commands.promote import promote
from otoflow_cli.commands.run import run

_MARKER_FILE = "made-by-otoflow-demo"


def demo(patients: PatientCountOption = 120) -> None:
    """Run the whole workflow on generated images, in a separate home."""
    from otoflow.model.adaptation import ADAPTATION_REPORT_FILE
    from otoflow.model.directory import REPORT_FILE
    from otoflow.registry.lookup import load_version

    home = _enter_demo_home()
    _print_heading("1. Three hospitals' images, generated")
    image_directory = home / "images"
    generate(image_directory, patients)
    sites = {name: image_directory / name for name in SITES}
    _print_heading("2. Central training at two of them: otoflow run")
    run([str(directory) for directory in sites.values()])
    _print_heading("3. Through the gate: otoflow promote challenger")
    promote("challenger")
    _print_heading("4. Private federated training: otoflow federate --epsilon 8 --budget 12")
    federate([f"{name}={directory}" for name, directory in sites.items()], epsilon=8, budget=12)
    print()
    privacy()
    _print_heading("5. The champion's findings for new images: otoflow predict")
    predict([image_directory / "samples"])
    private_report = load_version("challenger")[1].path / REPORT_FILE

    new_site_sources = [str(image_directory / NEW_SITE)]
    _print_heading(f"6. The third hospital has another camera: otoflow evaluate --site {NEW_SITE}")
    evaluate(new_site_sources, site=NEW_SITE)
    _print_heading(
        f"7. It goes live from its own labelled ears: otoflow adapt --site {NEW_SITE}, then promote"
    )
    adapt(new_site_sources, NEW_SITE)
    print()
    promote("challenger")
    _print_heading(f"8. Its new images get findings: otoflow predict --site {NEW_SITE}")
    predict([image_directory / f"samples-{NEW_SITE}"], site=NEW_SITE)

    _print_heading("Everything above is synthetic, and says nothing about real ears")
    print(f"Report:          {load_version('champion')[1].path / REPORT_FILE}")
    print(f"Private report:  {private_report}")
    print(f"Adaptation:      {load_version('champion')[1].path / ADAPTATION_REPORT_FILE}")
    print(f"Sample images:   {image_directory / 'samples'}")
    program = shlex.quote(str(Path(sys.executable).with_name("otoflow")))
    print(f"Serve them:      OTOFLOW_HOME={shlex.quote(str(home))} {program} serve")
    print("                 then drop the samples on http://127.0.0.1:8080")


def _enter_demo_home() -> Path:
    """Create an empty home, separate from the user's registry and store, switch to it and return it."""
    from otoflow.storage.store import create_directory_atomically

    home = settings.get_home_directory() / "demo"
    if home.exists():
        if not (home / _MARKER_FILE).exists():
            raise OtoflowError(f"{home} was not made by the demo; move it, or set OTOFLOW_HOME elsewhere")
        old_home = home.with_name(".unfinished-old-demo")
        shutil.rmtree(old_home, ignore_errors=True)
        shutil.rmtree(home.rename(old_home))  # Renamed first, so that a kill leaves no home without a marker.
    with create_directory_atomically(home) as staging_directory:
        (staging_directory / _MARKER_FILE).write_text("The next `otoflow demo` deletes this directory.\n")
    os.environ["OTOFLOW_HOME"] = str(home)
    os.environ["XDG_STATE_HOME"] = str(home / "state")  # Each demo starts with unspent privacy budgets.
    for name in ("OTOFLOW_STORE", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        os.environ.pop(name, None)
    return home


def _print_heading(text: str) -> None:
    typer.secho(f"\n{text}", bold=True)
