from typing import Annotated

import typer

from otoflow_cli.terminal import escape_control_characters


def prune(
    keep: Annotated[int, typer.Option(min=0, metavar="N", help="Also keep the N newest versions.")] = 0,
    caches: Annotated[
        bool,
        typer.Option("--caches", help="Also delete cached features, and checkpoints of unfinished work."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be deleted.")] = False,
) -> None:
    """Delete finished runs' files, and the versions that neither serving nor rollback needs.

    The newest version is kept, as is any that has an alias, was ever served, or can be rolled back to.
    """
    from otoflow.operations import pruning

    sizes = []
    for removal in pruning.prune_home(keep, caches, dry_run):
        print(escape_control_characters(f"{'Would delete' if dry_run else 'Deleted'} {removal.description}"))
        sizes.append(removal.size_bytes)
    verb = "Would free" if dry_run else "Freed"
    print(f"{verb} {sum(sizes) / 1e6:,.1f} MB on this machine." if sizes else "Nothing to delete.")
