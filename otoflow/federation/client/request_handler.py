"""A site's request handler. It treats every request as untrusted, and checks it against the site's policy."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock

from otoflow.data.dataset import Split
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.errors import OtoflowError
from otoflow.federation.client import gradient_factory
from otoflow.federation.client.charging import compute_terms_digest, create_run_request
from otoflow.federation.client.dataset import Embedder, SiteDataset
from otoflow.federation.client.egress import (
    GradientFunction,
    ReplyBuilder,
    Units,
    create_acceptance_reply,
    create_refusal_reply,
)
from otoflow.federation.client.reply_padding import ReplyTimer
from otoflow.federation.client.secure_aggregation import create_mask_function
from otoflow.federation.client.validation import check_arrays, check_compatibility, check_policy
from otoflow.federation.protocol.messages import (
    Membership,
    SiteProfile,
    SiteRefusalError,
    SiteRequest,
    pack_arrays,
    pack_message,
    select_by_key_prefix,
    unpack_arrays,
    unpack_message,
)
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.statistics import (
    calibration,
    count_statistics,
    dataset_statistics,
    evaluation_statistics,
)
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.parameters import NetworkParameters
from otoflow.model.spec import ModelSpec
from otoflow.model.summary_features import SummaryFeatureExtractor
from otoflow.parallel import limit_blas_threads, map_in_threads
from otoflow.privacy.clipping import Array, Arrays, ClippedSum, compute_clipped_sum
from otoflow.privacy.ledger import LedgerQuote, LedgerRefusalError
from otoflow.privacy.ledger_protocol import RunLedger
from otoflow.privacy.ledger_state import LedgerRun
from otoflow.privacy.masking import PairwiseMasker
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store, open_store

log = logging.getLogger(__name__)

_BASIS_PREFIX = "site/bases"
_ALL_SPLITS: tuple[Split, ...] = ("train", "validation", "test")
REFERENCE_FRAMES = 3
"""The images per unit that the drift reference reads. More frames add time but little information."""


class Site:
    """Answers the coordinator's requests from one hospital's images."""

    def __init__(
        self, policy: SitePolicy, *, store: Store | None = None, ledger: RunLedger | None = None
    ) -> None:
        """A simulated site passes `store` and `ledger`. By default, those of `policy` are opened."""
        self._policy = policy
        self._store = store or open_store(policy.store)
        self._injected_ledger = ledger
        self._manifest: tuple[bytes, SiteManifest] | None = None
        self._last_basis: tuple[str, Array] | None = None
        self._cached_gradient_function: tuple[object, GradientFunction, SiteDataset] | None = None
        self._encoded_runs: set[str] = set()
        self._cached_masker: tuple[str, PairwiseMasker] | None = None
        self._timer = ReplyTimer(None, self._store)

    @classmethod
    def open(cls, policy_file: Path) -> Self:
        return cls(SitePolicy.load(policy_file))

    @limit_blas_threads()
    def handle_request(self, request: bytes) -> bytes:
        """Return the serialised reply. It never raises, and no error's text reaches the reply or the log."""
        try:
            with self._pad_reply_time():
                return self._create_reply(request)
        except (SiteRefusalError, LedgerRefusalError) as refusal:
            return _log_refusal(refusal)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            locations = " < ".join(
                f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames)
            )
            log.error("failed with %s at %s", type(error).__name__, locations)
            return create_refusal_reply("site_fault")

    @contextmanager
    def _pad_reply_time(self) -> Iterator[None]:
        """Extend the block to its deadline, and exclude the site's other jobs until then.

        A concurrent request would time its probes under this one's load, and so reveal when the work ends.
        """
        capacity = self._policy.image_capacity
        with FileLock(f"{self._policy.ledger}.reply.lock") if capacity else nullcontext():
            self._timer = ReplyTimer(capacity, self._store)
            try:
                yield
            finally:
                self._timer.wait_for_deadline()

    @cached_property
    def _ledger(self) -> RunLedger:
        return self._injected_ledger or self._policy.open_ledger()

    def _create_reply(self, data: bytes) -> bytes:
        try:
            request, arrays = unpack_message(SiteRequest, data, "the request")
        except OtoflowError:
            raise SiteRefusalError("protocol_mismatch") from None
        plan = request.plan
        task = request.task
        ledger = self._ledger
        if request.ledger_head:
            ledger.require_head(request.ledger_head)
        if task.step == "close":
            ledger.close_run(plan.run, compute_terms_digest(plan), plan.compute_released_cost)
            self._cached_gradient_function = None
            return create_acceptance_reply(self._create_profile())
        check_policy(plan, self._policy)
        check_compatibility(request, self._read_manifest().taxonomy)
        run_request = create_run_request(plan, self._policy)
        limit = self._policy.get_cost_limit(ledger.get_spent_cost() + plan.cost)
        if task.step == "check":
            quote = ledger.quote_run(run_request, limit, request_approval=not task.dry_run)
            profile = self._create_profile(quote)
            return _log_refusal(quote.refusal, profile) if quote.refusal else create_acceptance_reply(profile)

        received_basis = arrays.pop("basis", None)
        basis = self._load_basis(task.basis, received_basis)
        if task.step != "admission":
            check_arrays(request, arrays, basis)
        try:
            run = ledger.admit_run(run_request, limit, self._read_manifest().pictures)
        except LedgerRefusalError as refusal:
            return _log_refusal(refusal, self._create_profile(ledger.quote_run(run_request, limit)))
        if task.step == "admission":
            return create_acceptance_reply(
                self._create_profile().replace(membership=self._get_membership(run))
            )

        add_masks = None
        if task.masking:
            if not (run.assumption and run_request.assumption):
                raise SiteRefusalError("bad_request")
            # The policy may have changed since the charge, so both assumptions apply.
            add_masks = create_mask_function(
                self._get_masker(run), task, run.assumption, run_request.assumption
            )
        request_content = pack_message(request.replace(ledger_head=None, plan=plan.get_terms()), arrays)
        egress = ReplyBuilder(ledger, run, plan, task, request_content, self._create_profile, add_masks)
        try:
            reply = self._release_step(egress, request, arrays, basis)
        except FileNotFoundError:  # A patient was erased during the step, and has since left the manifest.
            reply = self._release_step(egress, request, arrays, basis)
        if (
            basis is not None and received_basis is not None
        ):  # Stored last, so that only a charged run uses storage.
            self._store.write(f"{_BASIS_PREFIX}/{task.basis}", pack_arrays({"basis": basis}))
        return reply

    def _get_masker(self, run: LedgerRun) -> PairwiseMasker:
        if self._cached_masker is None or self._cached_masker[0] != run.charge_id:
            policy = self._policy
            masker = PairwiseMasker(policy.name, self._ledger.key, run.charge_id, run.terms, policy.peer_keys)
            self._cached_masker = (run.charge_id, masker)
        return self._cached_masker[1]

    def _get_membership(self, run: LedgerRun) -> Membership | None:
        if run.assumption is None:
            return None
        return Membership(run_key=self._get_masker(run).run_key, honest_sites=run.assumption.honest_sites)

    def _release_step(
        self, egress: ReplyBuilder, request: SiteRequest, arrays: Arrays, basis: Array | None
    ) -> bytes:
        step = request.task.step
        if step == "round":
            return egress.release_update(
                arrays["weights"], lambda units: self._prepare_gradients(units, request, arrays, basis)
            )
        measure_by_step = {
            "census": self._measure_census,
            "calibration": self._measure_calibration,
            "assessment": self._measure_assessment,
        }

        def measure_step(units: Units) -> dict[str, ClippedSum]:
            self._extend_deadline(request, arrays, basis)
            return measure_by_step[step](units, request, arrays, basis)

        return egress.release_statistics(measure_step)

    def _extend_deadline(self, request: SiteRequest, arrays: Arrays, basis: Array | None) -> None:
        """Allow for reading every image's features or logits, as each step but a repeated round does."""
        run_has_encoded = request.plan.run in self._encoded_runs
        self._timer.add_loading(
            request, arrays, basis, self._read_manifest().cached_features, run_has_encoded
        )

    def _read_manifest(self) -> SiteManifest:
        """Return the current site manifest, which is reread because a patient may withdraw at any time."""
        if not self._store.exists(SITE_MANIFEST_KEY):
            raise SiteRefusalError("not_enrolled")
        data = self._store.read(SITE_MANIFEST_KEY)
        if self._manifest is None or self._manifest[0] != data:
            self._manifest = (data, SiteManifest.from_json(data, SITE_MANIFEST_KEY))
        manifest = self._manifest[1]
        if manifest.unit != self._policy.privacy_unit:
            raise SiteRefusalError("not_enrolled")
        return manifest

    def _create_profile(self, quote: LedgerQuote | None = None) -> SiteProfile:
        ledger = self._ledger
        policy = self._policy
        manifest = self._read_manifest()
        budget_status = policy.get_budget_status(ledger.get_spent_cost())
        return SiteProfile(
            standing=budget_status,
            standing_after=policy.get_budget_status(quote.spent_after) if quote else budget_status,
            unit=manifest.unit,
            not_assessed=manifest.not_assessed,
            synthetic=manifest.synthetic,
            ledger_head=ledger.get_head(),
            labels=manifest.declared_labels,
            needs_count=bool(quote and quote.needs_count),
            next_cohort_at=ledger.get_next_opening(),
        )

    def _load_basis(self, basis_digest: str | None, received_basis: Array | None) -> Array | None:
        """Return the public projection for `basis_digest`: cached, `received_basis` or stored."""
        if basis_digest is None:
            return None
        if self._last_basis and self._last_basis[0] == basis_digest:
            return self._last_basis[1]
        if received_basis is None:
            key = f"{_BASIS_PREFIX}/{basis_digest}"
            if not self._store.exists(key):
                raise SiteRefusalError("basis_missing")
            received_basis = unpack_arrays(self._store.read(key))["basis"]
        elif compute_sha256(pack_arrays({"basis": received_basis})) != basis_digest:
            raise SiteRefusalError("bad_request")
        self._last_basis = (basis_digest, received_basis)
        return received_basis

    def _select_dataset(self, units: Units, *splits: Split) -> SiteDataset:
        return SiteDataset.select_units(self._store, self._read_manifest(), units, splits)

    def _select_training_dataset(self, units: Units, plan: Plan) -> SiteDataset:
        """Return the training units. A private run includes the validation split, which is too small
        alone.
        """
        if plan.private:
            return self._select_dataset(units, "train", "validation")
        return self._select_dataset(units, "train")

    def _measure_census(
        self, units: Units, request: SiteRequest, arrays: Arrays, basis: Array | None
    ) -> dict[str, ClippedSum]:
        plan = request.plan
        if plan.kind == "statistics":
            dataset = self._select_dataset(units, *_ALL_SPLITS)
            return count_statistics.measure_counts(
                dataset.get_targets(plan.taxonomy.ids), dataset.unit_sizes, plan.private
            )
        dataset = self._select_training_dataset(units, plan)
        offset = arrays["offset"]
        inputs: Array = np.zeros((len(dataset.images), 0))
        if plan.starts_with_head:
            inputs = dataset.compute_head_inputs(plan.recipe, np.ones_like(offset), offset, basis)
            self._encoded_runs.add(plan.run)
        return dataset_statistics.measure_sums(
            dataset.get_targets(plan.taxonomy.ids), inputs, dataset.unit_sizes, basis is not None
        )

    def _prepare_gradients(
        self, units: Units, request: SiteRequest, arrays: Arrays, basis: Array | None
    ) -> tuple[GradientFunction, int]:
        plan, task = request.plan, request.task
        fixed_arrays: Arrays = {
            name: arrays[name] for name in ("scale", "offset", "statistics") if name in arrays
        }
        phase = plan.get_phase(task.round)
        cache_key = (
            plan.run,
            units,
            task.labels,
            task.basis,
            phase,
            *(values.tobytes() for values in fixed_arrays.values()),
        )
        self._timer.add_gradient_steps(plan, phase, arrays["weights"].size)
        if self._cached_gradient_function is None or self._cached_gradient_function[0] != cache_key:
            if phase == "head":
                self._extend_deadline(request, fixed_arrays, basis)
            dataset = self._select_training_dataset(units, plan)
            self._cached_gradient_function = (
                None  # Frees the previous function's memory before the next is built.
            )
            compute_gradients = gradient_factory.create_gradient_function(
                dataset, plan.recipe, task.labels, fixed_arrays, basis, phase
            )
            self._cached_gradient_function = (cache_key, compute_gradients, dataset)
            if phase == "head":
                self._encoded_runs.add(plan.run)
        _, compute_gradients, dataset = self._cached_gradient_function
        # A withdrawn unit is masked, because the time to load the others again would reveal the withdrawal.
        is_enrolled = dataset.find_enrolled_units(self._read_manifest())
        return lambda weights, sample_mask, clip_norm: compute_gradients(
            weights, sample_mask & is_enrolled, clip_norm
        ), len(is_enrolled)

    def _measure_calibration(
        self, units: Units, request: SiteRequest, arrays: Arrays, _: object
    ) -> dict[str, ClippedSum]:
        plan = request.plan
        network = NetworkParameters(**arrays)
        self._cached_gradient_function = None
        dataset = (
            self._select_training_dataset(units, plan)
            if plan.private
            else self._select_dataset(units, "validation")
        )
        logits = dataset.compute_logits(plan.recipe, network)
        targets = dataset.get_targets(request.task.labels)
        sums = calibration.measure_residuals(
            logits,
            network.compute_mean_image_logits(),
            targets,
            dataset.unit_sizes,
            plan.recipe.output,
            plan.private,
        )
        return {"calibration": sums}

    def _measure_assessment(
        self, units: Units, request: SiteRequest, arrays: Arrays, _: object
    ) -> dict[str, ClippedSum]:
        plan = request.plan
        # A training run spends the other splits' budget on its rounds, so only the test split may be read.
        reads_all_splits = plan.kind == "evaluation" and request.task.all_splits
        test_dataset = (
            self._select_dataset(units, *_ALL_SPLITS)
            if reads_all_splits
            else self._select_dataset(units, "test")
        )
        spec = request.task.models["challenger"]
        network = NetworkParameters(**select_by_key_prefix("challenger", arrays))
        embedder = Embedder(spec.recipe, network)
        scores = spec.compute_scores(embedder.compute_logits(test_dataset))
        sums = evaluation_statistics.measure_sums(
            spec, scores, test_dataset.get_targets(spec.labels), test_dataset.unit_sizes, plan.private
        )
        if plan.kind == "evaluation":
            return sums
        champion = request.task.models.get("champion")
        champion_scores = None
        if champion:
            champion_scores = champion.compute_scores(
                test_dataset.compute_logits(
                    champion.recipe, NetworkParameters(**select_by_key_prefix("champion", arrays))
                )
            )
        comparison = evaluation_statistics.measure_paired_comparison(spec, champion, arrays["prevalence"])
        contributions = [
            comparison.compute_contribution(
                test_dataset.images[rows.start : rows.stop],
                scores[rows],
                None if champion_scores is None else champion_scores[rows],
            )
            for rows in test_dataset.get_unit_ranges()
        ]
        return sums | {
            "comparison": compute_clipped_sum(np.reshape(contributions, (-1, comparison.size)), 1),
            "reference": _sum_reference_features(
                self._select_dataset(units, "train", "validation"), spec, network, embedder
            ),
        }


def _log_refusal(refusal: SiteRefusalError | LedgerRefusalError, profile: SiteProfile | None = None) -> bytes:
    """Log `refusal` and return its reply. The ledger's messages name no patient or image."""
    level = logging.INFO if refusal.code == "awaiting_approval" else logging.WARNING  # It is polled.
    log.log(level, "refused a request: %s", refusal)
    return create_refusal_reply(refusal.code, profile)


def _sum_reference_features(
    dataset: SiteDataset, spec: ModelSpec, network: NetworkParameters, embedder: Embedder
) -> ClippedSum:
    """Return the sum of each unit's mean signature, the reference for drift and the review flag."""
    extractor = SummaryFeatureExtractor.from_encoder(spec, embedder)

    def compute_image_signature(row: int) -> Array:
        embedding = embedder.compute_stored_embedding(dataset, row)
        return extractor.compute_signature(
            InferenceOutput(
                dataset.load_pixels(row, spec.recipe), network.compute_logits(embedding), embedding
            )
        )

    def compute_unit_signature(rows: range) -> Array:
        return compute_clipped_sum(
            np.mean([compute_image_signature(row) for row in rows[:REFERENCE_FRAMES]], 0)[None], 1
        ).total

    return ClippedSum(
        sum(map_in_threads(compute_unit_signature, dataset.get_unit_ranges()), np.zeros(extractor.size)), 1
    )
