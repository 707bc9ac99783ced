"""The list of commands, and the one place where an error becomes a message."""

import atexit
import gc
import sys
from collections.abc import Callable

import typer

from otoflow.errors import OtoflowError, convert_to_otoflow_errors
from otoflow_api.home import maintain_home
from otoflow_api.process import dedicate_process
from otoflow_cli.commands import (
    adapt,
    agreement,
    backup,
    baseline,
    cluster,
    demo,
    evaluate,
    export,
    federate,
    feedback,
    forget,
    generate,
    ingest,
    leaks,
    predict,
    privacy,
    promote,
    prune,
    record,
    run,
    serve,
    site,
    study,
    submit,
    token,
    ui,
)
from otoflow_cli.terminal import escape_control_characters, print_note

app = typer.Typer(
    help="Train, check, ship and monitor a multilabel eardrum classifier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _add_commands(panel: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=panel)(command)


_add_commands("Start here", demo.demo, generate.generate)
_add_commands("Data", ingest.ingest, agreement.agreement, forget.forget, forget.reapply_erasures)
app.command("leaks", rich_help_panel="Data")(leaks.check_leaks)
_add_commands(
    "Training", run.run, adapt.adapt, federate.federate, privacy.privacy, study.study, submit.submit, ui.ui
)
_add_commands(
    "Versions", promote.versions, evaluate.evaluate, promote.promote, promote.rollback, export.export
)
_add_commands("Home", backup.backup, prune.prune)
_add_commands("Serving", predict.predict, record.record, serve.serve, feedback.feedback)
app.add_typer(token.app, name="token", rich_help_panel="Serving")
app.add_typer(baseline.app, name="baseline", rich_help_panel="Serving")
app.add_typer(cluster.app, name="cluster", rich_help_panel="Kubernetes")
app.add_typer(site.app, name="site", rich_help_panel="Kubernetes")


def main() -> None:
    dedicate_process(print_note)
    if {"forget", "promote", "rollback", "versions"}.intersection(sys.argv[1:2]):
        # These mostly import MLflow, and garbage collection takes a third of that import's time.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    try:
        with convert_to_otoflow_errors():
            if sys.argv[1:] and "--help" not in sys.argv:
                maintain_home()
            app(prog_name="otoflow")
    except OtoflowError as error:
        sys.exit(escape_control_characters(f"error: {error}"))
