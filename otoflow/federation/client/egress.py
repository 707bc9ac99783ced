"""A site's only egress point. Every byte that a coordinator receives is serialised in this module.

A reply holds an optional fixed refusal code, a `SiteProfile` derived from the policy and the ledger, and
arrays. The arrays come only from `_add_noise` and `_mask_sum`. Both accept only a `ClippedSum`, add the noise
or the share of it that the plan was charged for, and run only inside `_release_arrays`, after the ledger has
charged the run.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from otoflow.federation.client.secure_aggregation import MaskFunction
from otoflow.federation.protocol.messages import (
    MASKED_PREFIX,
    REFUSAL_MESSAGES,
    SPACING_PREFIX,
    SiteProfile,
    SiteRefusalError,
    SiteReply,
    Task,
    pack_arrays,
    pack_message,
    unpack_arrays,
)
from otoflow.federation.protocol.plan import STATISTICS_BY_STEP, Plan
from otoflow.privacy import distributed_noise, noise
from otoflow.privacy.clipping import Array, Arrays, ClippedSum
from otoflow.privacy.ledger_protocol import RunLedger
from otoflow.privacy.ledger_state import LedgerRun
from otoflow.serialization import compute_sha256

Units = frozenset[str]
"""The units that were charged for the run. No other may be read."""
GradientFunction = Callable[[Array, NDArray[np.bool_], float], ClippedSum]
"""Maps (weights, unit mask, clip norm) to the sum of those units' clipped gradients, followed by tallies.

The last tally is their loss."""


def create_refusal_reply(code: str, profile: SiteProfile | None = None) -> bytes:
    """Return a refusal reply. A `code` that is not a known refusal code is sent as `site_fault`."""
    return pack_message(
        SiteReply(refusal=code if code in REFUSAL_MESSAGES else "site_fault", profile=profile), {}
    )


def create_acceptance_reply(profile: SiteProfile) -> bytes:
    """Return the reply to a check, an admission or a close, none of which reads an image."""
    return pack_message(SiteReply(profile=profile), {})


class ReplyBuilder:
    """Builds the reply to one task.

    Args:
        ledger: Records the release, and stores its arrays.
        run: The ledger's reservation for `plan`, which fixes both the units and the noise.
        plan: The run's plan.
        task: The step to answer.
        request_content: Identifies the request. A repeated request gets the same arrays.
        get_profile: Returns the site's profile, and is called after the release.
        add_masks: Adds the site's masks, if `task` asks for a masked sum.
    """

    def __init__(
        self,
        ledger: RunLedger,
        run: LedgerRun,
        plan: Plan,
        task: Task,
        request_content: bytes,
        get_profile: Callable[[], SiteProfile],
        add_masks: MaskFunction | None = None,
    ) -> None:
        self._ledger = ledger
        self._plan = plan
        self._noise_scale = run.noise_scale
        self._task = task
        self._request_content = request_content
        self._get_profile = get_profile
        self._add_masks = add_masks

    def release_statistics(self, measure: Callable[[Units], Mapping[str, ClippedSum]]) -> bytes:
        """Return a reply with the noised sums that `measure` computes from the run's units."""

        def compute_arrays(units: Units) -> Arrays:
            sums = measure(units)
            if not sums.keys() <= STATISTICS_BY_STEP[self._task.step]:
                raise SiteRefusalError("site_fault")
            masking = self._task.masking
            arrays: Arrays = {}
            for name, exact_sum in sums.items():
                noise_multiplier = self._plan.statistic_noise[name]
                if masking and name not in masking.per_site:
                    arrays |= self._mask_sum(name, exact_sum, noise_multiplier)
                else:
                    arrays[name] = _add_noise(exact_sum, self._noise_scale * noise_multiplier)
            return arrays

        return self._release_arrays(compute_arrays)

    def release_update(
        self, weights: Array, prepare_gradients: Callable[[Units], tuple[GradientFunction, int]]
    ) -> bytes:
        """Return a reply with the update of DP-SGD from `weights`.

        `prepare_gradients` returns the gradient function and the unit count. The local model depends on
        the data only through noised sums. A masked update is one gradient, followed by its loss.
        """
        task = self._task
        settings = self._plan.federation
        noise_multiplier = self._plan.round_noise[task.round - 1]

        def compute_masked_arrays(units: Units) -> Arrays:
            compute_gradients, unit_count = prepare_gradients(units)
            sample_mask = noise.sample_poisson_mask(unit_count, settings.sample_rate)
            return self._mask_sum(
                "update", compute_gradients(weights, sample_mask, settings.clip), noise_multiplier
            )

        def compute_arrays(units: Units) -> Arrays:
            compute_gradients, unit_count = prepare_gradients(units)
            accumulated_update = np.zeros(weights.size, np.float32)
            tallies = []
            for _ in range(settings.steps):
                sample_mask = noise.sample_poisson_mask(unit_count, settings.sample_rate)
                local_weights = weights - task.step_size * accumulated_update
                noised_sum = _add_noise(
                    compute_gradients(local_weights, sample_mask, settings.clip),
                    self._noise_scale * noise_multiplier,
                )
                accumulated_update *= 1 - task.proximal
                accumulated_update += noised_sum[: weights.size]
                tallies.append(noised_sum[weights.size :].copy())
                del noised_sum  # It is twice the network's size.
            return {"update": accumulated_update, "tallies": np.sum(tallies, 0)}

        return self._release_arrays(compute_masked_arrays if task.masking else compute_arrays)

    def _release_arrays(self, compute_arrays: Callable[[Units], Arrays]) -> bytes:
        plan, ledger = self._plan, self._ledger
        released_bytes = ledger.release_step(
            plan.run,
            self._task.name,
            self._request_content,
            lambda: pack_arrays(compute_arrays(ledger.get_participants(plan.run))),
            plan.scale_noise(self._noise_scale).compute_released_cost,
        )
        return pack_message(SiteReply(profile=self._get_profile()), unpack_arrays(released_bytes))

    def _mask_sum(self, name: str, exact_sum: ClippedSum, noise_multiplier: float) -> dict[str, np.ndarray]:
        """Return the total with the site's share of the noise and its masks, and the grid's spacing."""
        assert self._task.masking and self._add_masks
        # The peers' shares follow the plan, so the extra noise that pays for a cohort count is not shared.
        variance_share = 1 / self._task.masking.honest_sites + (self._noise_scale**2 - 1)
        encoded = distributed_noise.encode_with_noise(exact_sum, noise_multiplier, variance_share)
        # The request holds the plan, the step, the participants and the model, so the masks cancel only if
        # every participant received the same ones.
        context = f"{compute_sha256(self._request_content)}/{name}"
        spacing = distributed_noise.compute_grid_spacing(exact_sum.clip_norm, noise_multiplier)
        return {
            MASKED_PREFIX + name: self._add_masks(encoded, context),
            SPACING_PREFIX + name: np.array([spacing]),
        }


def _add_noise(exact_sum: ClippedSum, noise_multiplier: float) -> Array:
    """Return the noised total. A multiplier of 0 has infinite cost, which the policy must allow."""
    if not noise_multiplier:
        return exact_sum.total
    return noise.add_noise(exact_sum.total, noise_multiplier * exact_sum.clip_norm)
