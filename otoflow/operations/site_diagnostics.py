"""The checks of `otoflow site check`. Results name files, so they must stay at the hospital."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from otoflow.data.site_manifest import SiteManifest
from otoflow.data.sources import Source
from otoflow.errors import OtoflowError
from otoflow.federation.client.ingestion import read_labels
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.flare.certificates import Kit
from otoflow.images.clips import is_clip
from otoflow.images.decode import decode_image
from otoflow.images.limits import UnreadableImageError
from otoflow.ingestion.file_copies import extract_copies
from otoflow.ingestion.image_import import read_embedded_patient_id
from otoflow.labels.loader import Entry
from otoflow.parallel import map_in_threads
from otoflow.privacy.ledger_replica import has_ledger
from otoflow.storage.store import open_store

SAMPLE_SIZE = 100
MAX_UNUSABLE_FRACTION = 0.1
CLOCK_TOLERANCE = timedelta(minutes=2)
RENEWAL_WARNING_PERIOD = timedelta(days=30)


@dataclass(frozen=True)
class DiagnosticResult:
    passed: bool
    detail: str


def check_site(kit_directory: Path, policy_path: Path) -> dict[str, DiagnosticResult]:
    """Return each check's result by name. Nothing is ingested or charged; only a TLS handshake is sent."""
    kit = Kit.open(kit_directory, "site")
    policy = SitePolicy.load(policy_path)
    if policy.name != kit.name:
        raise OtoflowError(f"{policy_path} is the policy of {policy.name}, but the kit is that of {kit.name}")
    try:
        server_time = kit.perform_handshake()
        connection = DiagnosticResult(
            True, f"{kit.address} answers, and each side accepts the other's certificate"
        )
    except OtoflowError as error:
        server_time = None
        connection = DiagnosticResult(False, str(error))
    clock = _run_check(lambda: compare_clocks(datetime.now(UTC), server_time))
    return {
        "data": _run_check(lambda: _check_data(policy)),
        "clock": clock,
        "certificate": _run_check(lambda: _check_certificate(kit)),
        "connection": connection,
        "ledger": _run_check(lambda: _check_ledger(policy)),
    }


def _run_check(check: Callable[[], str]) -> DiagnosticResult:
    try:
        return DiagnosticResult(True, check())
    except OtoflowError as error:
        return DiagnosticResult(False, str(error))


def compare_clocks(local_time: datetime, server_time: datetime | None) -> str:
    """Return a description of the clock skew. Raise OtoflowError if it is unknown or over CLOCK_TOLERANCE."""
    if server_time is None:
        raise OtoflowError(f"it reads {local_time:%F %R} UTC here, and the server's time is unavailable")
    skew = abs(local_time - server_time)
    direction = "ahead of" if local_time > server_time else "behind"
    description = f"{skew.total_seconds():.0f} s {direction} the server's"
    if skew > CLOCK_TOLERANCE:
        raise OtoflowError(f"it is {description}; turn on time synchronisation on this node")
    return description


def _check_certificate(kit: Kit) -> str:
    kit.check_not_expired()
    if kit.read_expiry_time() - datetime.now(UTC) < RENEWAL_WARNING_PERIOD:
        raise OtoflowError(
            f"it expires on {kit.read_expiry_time():%F}; ask the operator to run `otoflow site "
            f"renew {kit.name}`"
        )
    return f"of site {kit.name}, valid until {kit.read_expiry_time():%F}"


def _check_ledger(policy: SitePolicy) -> str:
    if not policy.ledger.exists() and not has_ledger(open_store(policy.store)):
        return "it is made when the first images are enrolled"
    status = policy.get_budget_status()
    return f"ε = {status.epsilon_spent:.4g} spent of {status.epsilon_budget:g}, at δ = {status.delta:g}"


@dataclass(frozen=True)
class _SourceSummary:
    labelled_count: int
    rejections: list[str]
    sampled_count: int
    image_errors: list[str]
    """The error of each sampled image that is unusable."""
    notes: list[str]


def can_start(policy: SitePolicy) -> bool:
    """Return whether the site has a readable ledger and at least one usable image.

    Until then its pod waits, so that the administrator can run commands in it.
    """
    try:
        _check_ledger(policy)
        summary = _summarize_source(policy)
    except OtoflowError:
        return False
    return len(summary.image_errors) < summary.sampled_count


def _check_data(policy: SitePolicy) -> str:
    summary = _summarize_source(policy)
    parts = [f"{summary.labelled_count} labelled images"]
    if summary.rejections:
        parts.append(f"{len(summary.rejections)} files rejected, such as {summary.rejections[0]}")
    parts.append(f"{len(summary.image_errors)} of the {summary.sampled_count} opened are unusable")
    parts += [*summary.image_errors[:1], *summary.notes]
    errors = []
    if policy.image_capacity and summary.labelled_count > policy.image_capacity:
        errors.append(f"image_capacity is {policy.image_capacity}; raise it well above the number of images")
    manifest = SiteManifest.read(open_store(policy.store))
    if manifest and manifest.held:
        errors.append(f"{len(manifest.held)} patient ids are held back; see `otoflow site merge-ids --help`")
    if errors or len(summary.image_errors) >= MAX_UNUSABLE_FRACTION * summary.sampled_count:
        raise OtoflowError("; ".join([*parts, *errors]))
    return "; ".join(parts)


def _summarize_source(policy: SitePolicy) -> _SourceSummary:
    source = Source.open(policy.source)
    if not source.paths:
        raise OtoflowError(f"{policy.source} is empty; upload the images and their labels")
    entries, rejected, notes = read_labels(policy, source)
    sample = entries[:: len(entries) // SAMPLE_SIZE + 1]
    errors = [error for error in map_in_threads(partial(_find_image_error, policy), sample) if error]
    rejections = [f"{rejection.path}: {rejection.reason}" for rejection in rejected]
    return _SourceSummary(len(entries), rejections, len(sample), errors, notes)


def _find_image_error(policy: SitePolicy, entry: Entry) -> str | None:
    try:
        data = entry.source.files.read(entry.path)
        if is_clip(data):
            extract_copies(data)
        else:
            decode_image(data, 32)
    except (UnreadableImageError, OSError) as error:
        return f"{entry.location}: {error}"
    if policy.privacy_unit == "patient" and not (entry.patient or read_embedded_patient_id(data)):
        return f"{entry.location}: it has no patient id (add a patient column, or set privacy_unit: group)"
    return None
