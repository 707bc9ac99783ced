import json
from typing import Annotated

import typer

from otoflow.errors import OtoflowError
from otoflow_cli.options import Json
from otoflow_cli.terminal import escape_control_characters, print_table


def promote(
    version: Annotated[str, typer.Argument(metavar="challenger|VERSION", help="The version to check.")],
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Promote it despite its checks. It is recorded.")
    ] = None,
) -> None:
    """Make a version champion, if it passes the gate."""
    from otoflow.promotion.promote import promote_version

    outcome = promote_version(version, override)
    event = outcome.event
    if not event:
        print(f"Version {outcome.version} is champion already.")
        return
    rows = [[check.name, check.result.replace("fail", "FAIL"), check.detail] for check in outcome.checks]
    print_table(["Check", "Result", "Detail"], rows)
    if refusal := outcome.describe_refusal():
        raise OtoflowError(escape_control_characters(refusal))
    print(f"\nVersion {event.version} is champion{', by override' if event.problems else ''}.")


def rollback(
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the history.")] = "",
) -> None:
    """Restore the previous champion."""
    from otoflow.promotion.promote import roll_back_champion

    event = roll_back_champion(reason)
    print(f"Version {event.champion} is champion again, in place of version {event.version}.")


def versions(as_json: Json = False) -> None:
    """List the registered versions, and who promoted what and when."""
    from otoflow.promotion.overview import list_versions_and_events

    version_rows, events = list_versions_and_events()
    if as_json:
        document = {
            "versions": [version.model_dump(mode="json") for version in version_rows],
            "history": [event.model_dump(mode="json") for event in events],
        }
        print(json.dumps(document))
        return
    if not version_rows:
        print("No version is registered; train one with `otoflow run`.")
        return
    print_table(
        ["Version", "Aliases", "Status", "Registered (UTC)", "Recipe", "Images", "Test Jaccard", "ε"],
        (
            [
                version.version,
                ", ".join(version.aliases),
                version.status,
                f"{version.registered:%Y-%m-%d %H:%M}",
                version.recipe,
                "generated" if version.synthetic else "real",
                "–" if version.samples_jaccard is None else f"{version.samples_jaccard:.3f}",
                "–" if version.epsilon is None else f"{version.epsilon:.3g}",
            ]
            for version in version_rows
        ),
    )
    if events:
        print()
        print_table(
            ["When (UTC)", "Who", "What", "Champion", "Why"],
            (
                [
                    f"{event.at:%Y-%m-%d %H:%M:%S}",
                    event.by,
                    f"{event.version} {event.action}",
                    event.champion or "–",
                    " ".join(event.remarks.split()),
                ]
                for event in events
            ),
        )
