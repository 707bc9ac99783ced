"""The alias watcher's subprocess. It reads a JSON request on stdin, and writes the response to stdout."""

import json
import sys

from otoflow.errors import OtoflowError
from otoflow.promotion.promote import reconcile_champion_alias, revert_champion
from otoflow.registry.client import open_registry
from otoflow.registry.direct_reader import CHAMPION, RegistryUnavailableError
from otoflow.registry.versions import fetch_model, get_version


def handle_worker_request(name: str, failed: str = "", served: str = "", problem: str = "") -> dict[str, str]:
    """Return the version and directory of the alias or number `name`.

    With `served`, instead revert the champion from version `failed` to that one, because of `problem`.
    """
    with open_registry() as client:
        if served:
            revert_champion(client, failed, served, problem)
            return {}
        version = reconcile_champion_alias(client) if name == CHAMPION else get_version(client, name)
        if not version:
            raise RegistryUnavailableError(
                "there is no champion that has passed the gate; see `otoflow versions`"
            )
        return {"version": str(version.version), "directory": str(fetch_model(client, version).path)}


if __name__ == "__main__":
    try:
        print(json.dumps(handle_worker_request(**json.load(sys.stdin))))
    except RegistryUnavailableError as error:
        sys.exit(" ".join(str(error).split()))
    except OtoflowError as error:
        print(json.dumps({"error": str(error)}))
