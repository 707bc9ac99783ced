import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from otoflow_cli.commands import site_ledger
from otoflow_cli.commands.cluster import (
    DirectoryOption,
    create_operator_token,
    format_apply_command,
    open_installation,
)
from otoflow_cli.commands.privacy import POLICY_IN_POD
from otoflow_cli.commands.store_options import S3BucketPrefix, S3Endpoint, S3Networks, parse_store_options
from otoflow_cli.options import Json
from otoflow_cli.terminal import print_note, print_table

app = typer.Typer(help="Hospitals' sites: their bundles, approvals and ledgers.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The site's name.")]


@app.command("add")
def create_site_bundle(
    name: Name,
    budget: Annotated[float, typer.Option(help="The ε that any one patient may ever be charged.")],
    privacy_unit: Annotated[str, typer.Option(metavar="patient|group", help="What ε protects.")] = "patient",
    gpu: Annotated[bool, typer.Option("--gpu", help="Train on one NVIDIA GPU.")] = False,
    predictor: Annotated[
        bool, typer.Option("--predictor", help="Serve a model inside the hospital.")
    ] = False,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The federation server, from another cluster.")
    ] = None,
    network: Annotated[list[str] | None, typer.Option(metavar="CIDR", help="Where that host is.")] = None,
    s3_endpoint: S3Endpoint = None,
    s3_network: S3Networks = None,
    s3_bucket_prefix: S3BucketPrefix = None,
    folder: DirectoryOption = None,
) -> None:
    """Write a new site's bundle: its namespace, kit, policy, storage and Deployment."""
    from otoflow.cluster.bundles import STORAGE_DIRECTORY, SiteBundleOptions, add_site
    from otoflow.flare.certificates import check_site_name

    options = {
        "name": check_site_name(name),
        "epsilon_budget": budget,
        "privacy_unit": privacy_unit,
        "gpu": gpu,
        "predictor": predictor,
        "address": address,
        "networks": network or (),
        "external_store": parse_store_options(s3_endpoint, s3_network, s3_bucket_prefix),
    }
    site = SiteBundleOptions.from_values(options, f"site {name}")
    installation = open_installation(folder)
    if not installation.exists:
        installation.write(create_operator_token)
        print_note(
            f"There was no installation in {installation.directory}, so this site belongs to a new one."
        )
    bundle = add_site(installation, site, create_operator_token)
    print_note(
        "The hospital reviews policy.yaml and runs the first two lines. The third watches its certificate's "
        "date."
    )
    print(
        format_apply_command(bundle / STORAGE_DIRECTORY),
        format_apply_command(bundle),
        format_apply_command(installation.directory),
        sep="\n",
    )


@app.command("renew")
def renew_site_bundle(
    name: Name,
    new_name: Annotated[
        str | None,
        typer.Option("--as", metavar="NEW-NAME", help="Withdraw the old kit, and keep the ledger."),
    ] = None,
    folder: DirectoryOption = None,
) -> None:
    """Give a site's bundle a new certificate and this release's manifests."""
    from otoflow.cluster.bundles import renew_site

    installation = open_installation(folder)
    kit = renew_site(installation, name, new_name)
    print_note(
        f"The new certificate lasts until {kit.read_expiry_time():%F}. Send the hospital kit/ and "
        f"manifests/ from {kit.directory.parent}, to replace those in their own bundle. A bundle of 0.2.0 "
        "also needs storage/ and passwords/*.id. Once they have applied it, run:"
    )
    print(format_apply_command(installation.directory))


@app.command("remove")
def revoke_site(name: Name, folder: DirectoryOption = None) -> None:
    """Revoke a site's access to the federation. Its images and its ledger are not deleted."""
    from otoflow.cluster.bundles import remove_site

    installation = open_installation(folder)
    remove_site(installation, name)
    print_note(f"Site {name} can no longer join once you run:")
    print(format_apply_command(installation.directory))


@app.command("check")
def diagnose_site(
    kit: Annotated[Path, typer.Option(help="The site's kit.")] = Path("/etc/otoflow/kit"),
    policy: site_ledger.Policy = POLICY_IN_POD,
    wait: Annotated[bool, typer.Option("--wait", help="Only wait until the site can start.")] = False,
    as_json: Json = False,
) -> None:
    """Check a site's data, clock, certificate, connection and ledger."""
    from otoflow.federation.protocol.policy import SitePolicy
    from otoflow.operations.site_diagnostics import can_start, check_site

    if wait:  # This goes to a pod's log, so it names no file.
        while not can_start(SitePolicy.load(policy)):
            print_note("The site cannot start yet; run `otoflow site check` in this container to see why.")
            time.sleep(15)
        return
    results = check_site(kit, policy)
    if as_json:
        print(json.dumps({name: asdict(result) for name, result in results.items()}))
    else:
        rows = [
            (name, "ok" if check_result.passed else "FAIL", check_result.detail)
            for name, check_result in results.items()
        ]
        print_table(("Check", "Result", "Detail"), rows)
    raise typer.Exit(0 if all(check_result.passed for check_result in results.values()) else 1)


app.add_typer(site_ledger.app)
