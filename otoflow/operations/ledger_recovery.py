"""Recovering a site's ledger under its own policy."""

import math
import re

from otoflow.errors import OtoflowError
from otoflow.federation.protocol.policy import BudgetStatus, SitePolicy
from otoflow.federation.server.site_connection import get_ledger_head_key
from otoflow.privacy import recovery
from otoflow.storage.store import open_store


def recover_site(
    policy: SitePolicy, head: str | None, *, write_off: bool, even_if_intact: bool = False
) -> BudgetStatus:
    """Resume or write off the site's ledger, and return its budget status.

    Args:
        head: The latest hash of this ledger that the coordinator recorded, if it is known.
        write_off: Treat the budget as spent, instead of resuming from a replica.
        even_if_intact: Allow the write-off of a ledger that passes its integrity check.
    """
    if head is not None:
        head = head.strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", head):
            raise OtoflowError(
                f"{head!r:.80} is not a ledger's head; give the 64 characters in the coordinator's "
                f"{get_ledger_head_key(policy.name)}"
            )
    store = open_store(policy.store)
    replicas = policy.get_replicas()
    if not write_off:
        recovery.resume_ledger(policy.ledger, store, head, replicas)
    elif even_if_intact or not recovery.is_intact(policy.ledger, store, head, replicas):
        recovery.write_off_ledger(policy.ledger, store, policy.get_cost_limit(math.inf), head, replicas)
    else:
        raise OtoflowError(
            f"site {policy.name}'s ledger appears intact, and a write-off cannot be undone; if it may be "
            "older than the site's last run, add --even-if-intact"
        )
    return policy.get_budget_status()
