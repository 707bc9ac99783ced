from typing import Annotated

import typer

from otoflow.errors import OtoflowError
from otoflow_cli.terminal import print_note, print_table

app = typer.Typer(help="The tokens with which other machines call the endpoint.", no_args_is_help=True)


NameArgument = Annotated[str, typer.Argument(help="The token's name, such as room-2.")]


@app.command("add")
def add_token(
    name: NameArgument,
    site: Annotated[str, typer.Option(help="The site whose images it will send.")],
    operator: Annotated[bool, typer.Option("--operator", help="Let it see every site's metrics.")] = False,
) -> None:
    """Create a token and print it."""
    from otoflow_serving.tokens import TokenFile

    print(TokenFile().add_token(name, site, operator))
    print_note("Only its hash is stored, so it cannot be shown again.")


@app.command("list")
def list_tokens() -> None:
    """Show each token's name and site."""
    from otoflow_serving.tokens import TokenFile

    rows = [
        (token.name, token.site, "operator" if token.operator else "", f"{token.created:%F}")
        for token in TokenFile().list_tokens()
    ]
    print_table(("name", "site", "role", "created"), rows)


@app.command("revoke")
def revoke_token(name: NameArgument) -> None:
    """Revoke a token. A running server rejects it from the next request."""
    from otoflow.storage.backup_index import list_backups
    from otoflow_api.home import list_token_files
    from otoflow_serving.tokens import TokenFile

    TokenFile().revoke_token(name)
    for backup in list_backups():
        try:
            for path in list_token_files(backup):
                TokenFile(path).remove_revoked()
        except (OSError, OtoflowError) as error:
            print_note(
                f"The backup {backup} keeps the token ({error}). A restore on this machine will revoke it."
            )
