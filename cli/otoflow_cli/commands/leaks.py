import json
import re
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from otoflow.errors import OtoflowError
from otoflow_cli.options import Json
from otoflow_cli.terminal import escape_control_characters

_MAX_PRINTED_ITEMS = 10


def check_leaks(
    exports: Annotated[
        list[Path] | None,
        typer.Argument(help="Exported versions to check as well.", exists=True, file_okay=False),
    ] = None,
    clean: Annotated[
        bool, typer.Option("--clean", help="Remove the ids, and delete the versions and runs that have them.")
    ] = False,
    patterns: Annotated[
        list[str] | None,
        typer.Option("--match", metavar="GLOB", help="Also treat the site names that match as patient ids."),
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="At a hospital's own site: its policy file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find patient ids that an earlier release stored as site names, from a column such as "Hospital ID"."""
    from otoflow.federation.protocol.policy import SitePolicy
    from otoflow.model.directory import ModelDirectory
    from otoflow.model.leaked_ids import count_groups_by_site
    from otoflow.operations import leaked_ids
    from otoflow.operations.local_sites import load_local_policies
    from otoflow.storage.store import open_store

    sites = [SitePolicy.load(policy)] if policy else load_local_policies().values()
    stores = [] if policy else [open_store()]
    stores += [open_store(site.store) for site in sites]
    store_sites = {store: leaked_ids.list_store_sites(store) for store in stores}
    version_sites = [] if policy else leaked_ids.list_version_sites()
    export_sites = {path: count_groups_by_site(ModelDirectory.open(path)) for path in exports or ()}
    tables = [
        *chain.from_iterable(store_sites.values()),
        *(version.group_counts for version in version_sites),
        *export_sites.values(),
    ]
    # An id that is evident in one table also counts in the others, which may have too few to show it.
    patient_ids = leaked_ids.find_patient_ids(tables, patterns or ())
    affected_stores = [store for store in stores if patient_ids.intersection(chain(*store_sites[store]))]
    versions = [version for version in version_sites if patient_ids.intersection(version.group_counts)]
    affected_exports = [path for path, names in export_sites.items() if patient_ids.intersection(names)]
    outputs = leaked_ids.find_affected_outputs(patient_ids) if patient_ids else []
    affected = {
        "stores": [store.uri for store in affected_stores],
        "versions": [version.number for version in versions],
        "outputs": list(map(str, outputs)),
        "exports": list(map(str, affected_exports)),
    }

    remaining = [f"the export {path}; delete it and each copy" for path in affected_exports]
    if clean and patient_ids:
        leaked_ids.delete_outputs(outputs)
        deletable_versions = [version for version in versions if not version.is_champion]
        if deletable_versions:
            leaked_ids.delete_versions(deletable_versions)
        for store in affected_stores:
            leaked_ids.remove_ids_from_store(store, patient_ids)
        champion = next((version for version in versions if version.is_champion), None)
        if champion:
            remaining.append(
                f"version {champion.number}, the champion; promote a retrained version, and run this again"
            )
        else:
            remaining += map(str, leaked_ids.find_remaining_files(patient_ids))

    if as_json:
        print(json.dumps({"patient_ids": len(patient_ids), **affected, "cleaned": clean and not remaining}))
    elif patient_ids:
        examples = _format_examples(patient_ids)
        print(
            escape_control_characters(f"{len(patient_ids)} site names appear to be patient ids: {examples}")
        )
        for kind, items in affected.items():
            if items:
                print(escape_control_characters(f"  {kind.capitalize()}: {', '.join(items)}"))
    else:
        print("No site name appears to be a patient id.")
    other_names = set(chain(*tables)) - patient_ids - {leaked_ids.REPLACEMENT_NAME}
    if other_names and not as_json:
        print(
            escape_control_characters(
                f"Read as real sites ({len(other_names)}): {_format_examples(other_names)}"
            )
        )
        print("If any of those is a patient id, name it with --match.")
    if patient_ids and not clean:
        raise OtoflowError(
            "`otoflow leaks --clean` removes these ids from the stores, and deletes these versions and "
            "outputs; delete exports and backups yourself"
        )
    if remaining:
        raise OtoflowError("\n  ".join(["patient ids remain in:", *remaining[:_MAX_PRINTED_ITEMS]]))
    if patient_ids and not as_json:
        print("Cleaned. Repeat any `otoflow forget` of these patients, and delete older backups.")


def _format_examples(names: set[str]) -> str:
    """Return the first few names, with each digit masked."""
    return ", ".join(sorted({re.sub(r"\d", "#", name) for name in names})[:_MAX_PRINTED_ITEMS])
