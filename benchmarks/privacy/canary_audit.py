"""An empirical audit of what leaves a site: `python benchmarks/privacy/canary_audit.py`.

Two label files differ by the rows of one canary patient, and each is enrolled at a site. The auditor plays a
coordinator who knows all the data, asks each site for a run's census and rounds again and again, reads only
the bytes that `Site.handle` returns, and guesses which site it was. Its mistakes give a lower bound on ε.
The command fails unless the bound stays under the reported ε for our code, and exceeds it for planted
faults in noise and clipping, and for a planted fault in enrolment of each canary's kind.

With --secure-aggregation the site has two peers, and the auditor reads all three masked replies. One missing
noise share hardly moves the bound, so the auditor also tests the variance of the noise against the charge.
"""

import argparse
import csv
import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy import stats

from otoflow.config.recipe import Augmentation, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import PREVALENCE, generate_site, render_ear_image
from otoflow.features.extraction import get_encoder_session
from otoflow.federation.client import gradient_factory, ingestion
from otoflow.federation.client.dataset import SiteDataset
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.messages import (
    Compatibility,
    Masking,
    SiteProfile,
    SiteReply,
    SiteRequest,
    Task,
    pack_arrays,
    pack_message,
    unpack_message,
)
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.secure_aggregation import sum_masked_replies
from otoflow.ingestion import source_import
from otoflow.privacy import accounting, distributed_noise, noise
from otoflow.privacy.clipping import LOSS_WEIGHT, Arrays
from otoflow.privacy.masking import PairwiseMasker
from otoflow.serialization import compute_sha256

DELTA = 1e-5
CONFIDENCE = 0.95
ROUNDS = 2
PATIENT_COUNT = 12
CANARY_IMAGES = 12
PILOT_RUNS = 5
PEERS = ("peer-1", "peer-2")
VARIANCE_TEST_LEVEL = 1e-6
LABELS = ("normal", "tympanic_perforation")
RECIPE = Recipe(augmentation=Augmentation(views=1))
COLUMNS = ("image", "patient", "normal", *PREVALENCE)
Rows = list[dict[str, str]]
Fault = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class EpsilonBounds:
    any_mechanism: float
    """Holds for every (ε, δ) mechanism, but `trials` runs cannot show more than about log(trials)."""
    gaussian: float
    """Tests the ledger's real claim, that a run is μ-Gaussian private, and gives that μ's ε."""


def compute_lower_bounds(false_positives: int, false_negatives: int, trial_count: int) -> EpsilonBounds:
    """Return bounds from Clopper-Pearson limits on both error rates (Nasr et al., arXiv:2302.07956)."""
    level = 1 - (1 - CONFIDENCE) / 2
    low, high = sorted(
        stats.beta.ppf(level, errors + 1, trial_count - errors) if errors < trial_count else 1.0
        for errors in (false_positives, false_negatives)
    )
    if low + high >= 1 - DELTA:
        return EpsilonBounds(0, 0)
    mu = -stats.norm.ppf(low) - stats.norm.ppf(high)
    return EpsilonBounds(math.log((1 - high - DELTA) / low), accounting.compute_epsilon(mu**2, DELTA))


def create_canary_rows(directory: Path, canary: str, other_rows: Rows) -> Rows:
    """Write the canary's images, and return its rows. Every `canary` but `images` has unusual rows."""
    rows = []
    for frame in range(CANARY_IMAGES):
        path = f"images/canary-{frame}.jpg"
        (directory / path).write_bytes(render_ear_image(LABELS[1:], ear=1, frame=frame))
        rows.append({"image": path, "patient": "canary", LABELS[1]: "x"})
    if canary == "copy":
        images = {row["patient"]: row["image"] for row in other_rows}
        return rows + [rows[0] | {"image": image} for image in images.values()]
    rows[0] |= {
        "images": {},
        "zero": {"normal": "0"},
        "prefix": {"image": f"D:/export/{rows[0]['image']}"},
        "typo": {LABELS[1]: "yse"},
    }[canary]
    return rows


def write_source(directory: Path, canary: str | None) -> Path:
    """Write generated images and a label file with a column of ticks for each label."""
    generate_site(directory, PATIENT_COUNT)
    with (directory / "labels.csv").open(newline="") as file:
        rows = [
            {"image": row["image"], "patient": row["patient"]} | dict.fromkeys(row["labels"].split(";"), "x")
            for row in csv.DictReader(file)
        ]
    canary_rows = create_canary_rows(directory, canary, rows) if canary else []
    write_rows(directory / "labels.csv", rows + canary_rows)
    return directory


def write_rows(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(rows)


def create_policy(source: Path, directory: Path) -> SitePolicy:
    """Everyone is in training, so that the canary is too. The budget is large enough for all the trials."""
    return SitePolicy(
        name="audited",
        source=str(source),
        labels=str(source / "labels.csv"),
        store=str(directory / "store"),
        ledger=directory / "ledger.db",
        epsilon_budget=1000,
        allow_no_privacy=True,
        validation_share=0,
        test_share=0,
        image_capacity=None,
    )


def enrol_site(directory: Path, canary: str | None) -> SitePolicy:
    policy = create_policy(write_source(directory / "source", canary), directory / "site")
    ingestion.ingest_site(policy, RECIPE)
    return policy


def copy_site(policy: SitePolicy) -> SitePolicy:
    """Return the policy of a copy of the enrolled site, with nothing spent."""
    directory = Path(tempfile.mkdtemp(dir=policy.ledger.parent.parent))
    shutil.copytree(policy.ledger.parent, directory, dirs_exist_ok=True)
    return policy.replace(store=str(directory / "store"), ledger=directory / "ledger.db")


def start_sites(policies: Sequence[SitePolicy]) -> dict[str, Site]:
    """Return copies of the enrolled sites by name. If there are several, each assumes all are honest."""
    copies = list(map(copy_site, policies))
    if len(copies) > 1:
        peer_keys = {policy.name: policy.read_public_key() for policy in copies}
        copies = [policy.replace(peer_keys=peer_keys, min_honest_sites=len(copies)) for policy in copies]
    return {policy.name: Site(policy) for policy in copies}


class Auditor:
    """A coordinator whose inputs are so large that every gradient is clipped, to maximise the canary's
    effect.
    """

    def __init__(self, fault: Fault, direction_count: int) -> None:
        """`fault` is planted in the audited site alone."""
        self._fault = fault
        width = get_encoder_session(RECIPE.encoder).get_outputs()[0].shape[1]
        self._basis = np.random.default_rng(0).normal(size=(width, direction_count)).astype(np.float32)
        self._arrays = {"scale": np.ones(width, np.float32), "offset": np.zeros(width, np.float32)}
        self._arrays["weights"] = np.zeros(len(LABELS) * (self._basis.shape[1] + 1), np.float32)
        self._name = compute_sha256(pack_arrays({"basis": self._basis}))

    def collect_releases(
        self, sites: Mapping[str, Site], plan: Plan, peer_sums: Arrays | None = None
    ) -> Arrays:
        """Return the best view of each sum that the audited site releases in a run's census and rounds.

        That is its own reply, or if that is masked, the sum of all replies less the exact `peer_sums`.
        """
        masking = None
        if plan.federation.secure_aggregation:
            profiles = {name: self._send_task(sites, name, plan, Task(step="admission"))[0] for name in sites}
            run_keys = {name: profile.membership.run_key for name, profile in profiles.items()}
            masking = Masking(run_keys=run_keys, honest_sites=len(sites))
        tasks = [Task(step="census", basis=self._name, masking=masking)]
        tasks += [
            Task(step="round", round=index + 1, labels=LABELS, basis=self._name, masking=masking)
            for index in range(plan.rounds)
        ]
        observed = {}
        for task in tasks:
            replies = {name: self._send_task(sites, name, plan, task)[1] for name in sites}
            sums = sum_masked_replies(["audited"], replies) if masking else replies["audited"]
            if sums is None:
                totals = sum_masked_replies(list(sites), replies)
                sums = {name: total - peer_sums[f"{task.name}/{name}"] for name, total in totals.items()}
            if "tallies" in sums:
                sums = {"update": np.append(sums["update"], sums["tallies"])}
            observed |= {f"{task.name}/{name}": values.astype(float) for name, values in sums.items()}
        return observed

    def _send_task(
        self, sites: Mapping[str, Site], name: str, plan: Plan, task: Task
    ) -> tuple[SiteProfile, Arrays]:
        arrays = self._arrays | ({"basis": self._basis} if task.step == "census" else {})
        request = SiteRequest(plan=plan, compatibility=Compatibility.from_plan(plan), task=task)
        with self._fault() if name == "audited" else nullcontext():
            reply_bytes = sites[name].handle_request(pack_message(request, arrays))
        reply, released = unpack_message(SiteReply, reply_bytes, "the reply")
        if reply.refusal:
            sys.exit(f"site {name} refused: {reply.refusal}")
        return reply.profile, released


@dataclass(frozen=True)
class AuditResult:
    reported_epsilon: float
    distance: float
    """Between the two sites' exact sums, in standard deviations of the noise."""
    variance_ratio: float
    """The variance of the rounds' noise, relative to the variance that was charged for."""
    variance_p_value: float
    bounds: EpsilonBounds

    @property
    def is_violation(self) -> bool:
        epsilon = max(self.bounds.gaussian, self.bounds.any_mechanism)
        return epsilon > self.reported_epsilon or self.variance_p_value < VARIANCE_TEST_LEVEL


def run_audit(
    policies: Sequence[SitePolicy],
    peers: Sequence[SitePolicy],
    auditor: Auditor,
    epsilon: float,
    trial_count: int,
) -> AuditResult:
    """Return the audit of `policies`: the site without the canary, and with it.

    Any `peers` have the patients of the first, and join it in secure aggregation.
    """

    def create_plan(epsilon: float | None, peers: Sequence[SitePolicy] = ()) -> Plan:
        settings = FederationSettings(
            epsilon=epsilon, delta=DELTA, rounds=ROUNDS, secure_aggregation=bool(peers)
        )
        names = ["audited", *(peer.name for peer in peers)]
        return Plan.create_training("audit", names, RECIPE, Taxonomy.load(""), settings)

    audited_plan = create_plan(epsilon, peers)
    # What the auditor knows in advance: the exact sums with and without the canary, and the noise's scale.
    without_canary, with_canary = (
        auditor.collect_releases(start_sites([policy]), create_plan(None)) for policy in policies
    )
    peer_sums = {name: len(peers) * values for name, values in without_canary.items()}
    federations = [start_sites([policy, *peers]) for policy in policies]

    def collect_runs(sites: Mapping[str, Site], prefix: str, run_count: int) -> list[Arrays]:
        plans = (audited_plan.replace(run=f"{prefix}-{index}") for index in range(run_count))
        return [auditor.collect_releases(sites, plan, peer_sums) for plan in plans]

    pilots = collect_runs(federations[0], "pilot", PILOT_RUNS)
    variance = {
        name: np.mean([(observed[name] - without_canary[name]) ** 2 for observed in pilots])
        for name in without_canary
    }

    def compute_squared_distance(first: Arrays, second: Arrays) -> float:
        return sum(np.sum((first[name] - second[name]) ** 2) / variance[name] for name in first)

    def predict_canary(observed: Arrays) -> bool:
        return compute_squared_distance(observed, without_canary) > compute_squared_distance(
            observed, with_canary
        )

    trials = [collect_runs(sites, "trial", trial_count) for sites in federations]
    false_positives, true_positives = (sum(map(predict_canary, runs)) for runs in trials)
    sensitivity = audited_plan.federation.clip * math.hypot(1, LOSS_WEIGHT)
    residuals = np.ravel(
        [
            (observed[f"round-{number}/update"] - exact[f"round-{number}/update"])
            / (multiplier * sensitivity)
            for runs, exact in zip(trials, (without_canary, with_canary), strict=True)
            for observed in runs
            for number, multiplier in enumerate(audited_plan.round_noise, 1)
        ]
    )
    return AuditResult(
        reported_epsilon=audited_plan.epsilon,
        distance=math.sqrt(compute_squared_distance(with_canary, without_canary)),
        variance_ratio=np.mean(residuals**2),
        variance_p_value=stats.chi2.cdf(np.sum(residuals**2), residuals.size),
        bounds=compute_lower_bounds(false_positives, trial_count - true_positives, trial_count),
    )


def patch_reduced_noise() -> AbstractContextManager[object]:
    add_noise = noise.add_noise
    return patch.object(noise, "add_noise", lambda total, noise_stddev: add_noise(total, noise_stddev / 10))


def patch_omitted_share() -> AbstractContextManager[object]:
    encode = distributed_noise.encode_with_noise
    return patch.object(
        distributed_noise,
        "encode_with_noise",
        lambda exact_sum, multiplier, _: encode(exact_sum, multiplier, 0),
    )


def patch_omitted_masks() -> AbstractContextManager[object]:
    return patch.object(PairwiseMasker, "add_masks", lambda _, values, *arguments: values)


def patch_per_image_clipping() -> AbstractContextManager[object]:
    """In the rounds only, so that it is their clipping which the audit must catch."""
    create_gradients = gradient_factory.create_gradient_function

    def create_faulty_gradients(dataset: SiteDataset, *arguments: Any) -> Any:
        gradients = create_gradients(
            replace(dataset, unit_sizes=np.ones(len(dataset.images), int)), *arguments
        )
        return lambda weights, sample_mask, clip_norm: gradients(
            weights, sample_mask.repeat(dataset.unit_sizes), clip_norm
        )

    return patch.object(gradient_factory, "create_gradient_function", create_faulty_gradients)


def patch_label_reader(transform: Callable[[Rows], Rows]) -> AbstractContextManager[object]:
    """Make enrolment read the label file's rows as `transform` returns them."""
    load_labels = source_import.label_sources

    def load_transformed_labels(sources: Any, label_file: str, *arguments: Any, **options: Any) -> Any:
        with Path(label_file).open(newline="") as file:
            rows = list(csv.DictReader(file))
        write_rows(Path(label_file), transform(rows))
        return load_labels(sources, label_file, *arguments, **options)

    return patch.object(source_import, "label_sources", load_transformed_labels)


def read_zero_as_file_convention(rows: Rows) -> Rows:
    """One `0` makes every empty cell mean not assessed."""
    if not any("0" in row.values() for row in rows):
        return rows
    return [{column: cell or "?" for column, cell in row.items()} for row in rows]


def read_patients_from_prefix(rows: Rows) -> Rows:
    """Paths without a common first component make that component the patient id."""
    prefixes = [row["image"].partition("/")[0] for row in rows]
    if len(set(prefixes)) == 1:
        return rows
    return [row | {"patient": prefix} for row, prefix in zip(rows, prefixes, strict=True)]


def drop_misspelt_columns(rows: Rows) -> Rows:
    """One unreadable cell makes its label not assessed in every row."""
    columns = {column for row in rows for column in COLUMNS[2:] if row[column] not in ("", "x")}
    return [row | dict.fromkeys(columns, "?") for row in rows]


def merge_patients_sharing_images(rows: Rows) -> Rows:
    """A patient joins the last patient who lists one of their images."""
    last_owners = {row["image"]: row["patient"] for row in rows}
    aliases = {
        row["patient"]: owner for row in rows if (owner := last_owners[row["image"]]) != row["patient"]
    }
    return [row | {"patient": aliases.get(row["patient"], row["patient"])} for row in rows]


@dataclass(frozen=True)
class AuditCase:
    canary: str
    code: str = "As released"
    fault: Fault = nullcontext


CASES = (
    *map(AuditCase, ("images", "zero", "prefix", "typo", "copy")),
    AuditCase("images", "A tenth of the noise", patch_reduced_noise),
    AuditCase("images", "Clipping per image", patch_per_image_clipping),
    AuditCase(
        "zero",
        "One row sets the file's convention",
        partial(patch_label_reader, read_zero_as_file_convention),
    ),
    AuditCase(
        "prefix", "One path changes every patient id", partial(patch_label_reader, read_patients_from_prefix)
    ),
    AuditCase("typo", "One cell drops its column", partial(patch_label_reader, drop_misspelt_columns)),
    AuditCase(
        "copy", "Shared images merge patients", partial(patch_label_reader, merge_patients_sharing_images)
    ),
)
MASKED_CASES = (
    AuditCase("images"),
    AuditCase("images", "One site omits its noise share", patch_omitted_share),
    AuditCase("images", "One site omits its masks", patch_omitted_masks),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    canaries = sorted({case.canary for case in CASES})
    parser.add_argument("--epsilon", type=float, nargs="+", default=[8])
    parser.add_argument("--trials", type=int, default=100, help="runs at each of the two sites")
    parser.add_argument("--directions", type=int, default=16, help="more sharpen the test of the variance")
    parser.add_argument("--canary", nargs="+", choices=canaries, default=canaries)
    parser.add_argument("--secure-aggregation", action="store_true", help="audit masked sums instead")
    arguments = parser.parse_args()
    print(
        "| Canary | Site code | Reported ε | Distance | Noise variance "
        "| Lower bound, Gaussian | Lower bound, any mechanism | Verdict |"
    )
    print("|---|---|---|---|---|---|---|---|")
    is_as_expected = True
    with tempfile.TemporaryDirectory() as temporary_directory:
        # No planted fault changes how the file without a canary is enrolled.
        without_canary = enrol_site(Path(temporary_directory, "without"), None)
        peers = [
            enrol_site(Path(temporary_directory, name), None).replace(name=name)
            for name in (PEERS if arguments.secure_aggregation else ())
        ]
        for index, case in enumerate(MASKED_CASES if peers else CASES):
            if case.canary not in arguments.canary:
                continue
            with case.fault():
                policies = [without_canary, enrol_site(Path(temporary_directory, str(index)), case.canary)]
            for epsilon in arguments.epsilon:
                result = run_audit(
                    policies, peers, Auditor(case.fault, arguments.directions), epsilon, arguments.trials
                )
                is_as_expected &= result.is_violation == (case.fault is not nullcontext)
                columns = (
                    f"{result.reported_epsilon:.3g} | {result.distance:.1f} | {result.variance_ratio:.2f} | "
                )
                columns += f"{result.bounds.gaussian:.2f} | {result.bounds.any_mechanism:.2f}"
                verdict = "caught" if result.is_violation else "within the claim"
                print(f"| `{case.canary}` | {case.code} | {columns} | {verdict} |", flush=True)
    sys.exit(not is_as_expected)


if __name__ == "__main__":
    main()
