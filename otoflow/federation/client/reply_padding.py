"""Padding of a site's reply times, so that they depend on its public capacity and not on its images.

A reply is due after the time that its work would take for `image_capacity` images. The operations per image
follow from the request, and their duration from timing the encoder and the store on non-patient inputs.
"""

import logging
import math
import statistics
import time
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from otoflow.config.recipe import Augmentation, Encoder
from otoflow.features.extraction import compute_embedding
from otoflow.federation.protocol.messages import SiteRequest, select_by_key_prefix
from otoflow.federation.protocol.plan import Phase, Plan
from otoflow.privacy.clipping import Array, Arrays
from otoflow.privacy.ledger_replica import ANCHOR_KEY
from otoflow.storage.store import Store

log = logging.getLogger(__name__)

SAFETY_FACTOR = 2
FIXED_SECONDS = 0.05
"""The time allowed for the ledger's transactions in any reply."""
LOOKUP_SECONDS = 1e-4
"""The time per image to read the site manifest and the ledger, or for one gradient step of a linear head."""
PARSE_SECONDS = 2.5e-4
"""Parsing one of the two objects that hold an image's cached features."""
SECONDS_PER_VALUE = 1e-9
"""One multiplication in a product of an image's features with the request's arrays."""
TENSORFLOW_CALL_SECONDS = 2e-3
DECODE_SECONDS = 0.02
"""Decoding one image, and measuring its quality."""
PASSES_PER_GRADIENT = 6
"""An image's gradient in TensorFlow, in forward passes."""


class ReplyTimer:
    """The deadline of one reply. With a `capacity` of None there is none, and nothing is measured."""

    def __init__(self, capacity: int | None, store: Store) -> None:
        self._capacity = capacity
        self._store = store
        self._started_at = time.monotonic()
        self._seconds_per_image = LOOKUP_SECONDS

    def add_loading(
        self,
        request: SiteRequest,
        arrays: Arrays,
        basis: Array | None,
        cached_features: tuple[Encoder, Augmentation] | None,
        run_has_encoded: bool,
    ) -> None:
        """Allow for reading or computing each image's features, and multiplying them by `arrays` and `basis`.

        `cached_features` are the settings that enrolment encoded. `run_has_encoded` says whether an earlier
        step has cached the training views of the request's recipe.
        """
        plan, task, recipe = request.plan, request.task, request.plan.recipe
        if not self._capacity or plan.kind == "statistics":
            return
        read_seconds = self._run_probe(lambda: _time_call(lambda: self._store.read(ANCHOR_KEY)))
        value_count = sum(values.size for values in arrays.values()) + (0 if basis is None else basis.size)
        self._seconds_per_image += 2 * (read_seconds + PARSE_SECONDS) + value_count * SECONDS_PER_VALUE
        if task.step in ("census", "round"):
            is_cached = run_has_encoded or cached_features == (recipe.encoder, recipe.augmentation)
            if plan.starts_with_head and not is_cached:
                self._add_encoding(recipe.encoder, 1, 1 + recipe.augmentation.views)
            return
        if task.step == "assessment" and plan.kind == "training":
            self._seconds_per_image += DECODE_SECONDS  # The drift reference reads pixels.
        networks = [
            (spec.recipe.encoder, select_by_key_prefix(role, arrays)) for role, spec in task.models.items()
        ]
        for encoder, network in networks or [(recipe.encoder, arrays)]:
            if "encoder" in network or not cached_features or encoder != cached_features[0]:
                self._add_encoding(encoder, 1, 1)

    def add_gradient_steps(self, plan: Plan, phase: Phase, weight_count: int) -> None:
        """Allow for one round's local steps."""
        recipe, step_count = plan.recipe, plan.federation.steps
        # The size of a Poisson sample varies, so the allowance is twice its mean.
        sampled_count = step_count * min(1, 2 * plan.federation.sample_rate)
        product_seconds = weight_count * SECONDS_PER_VALUE
        if phase != "head":
            self._add_encoding(recipe.encoder, sampled_count, PASSES_PER_GRADIENT)
        elif recipe.head.hidden_units:
            pass_count = PASSES_PER_GRADIENT * (1 + recipe.augmentation.views)
            self._seconds_per_image += sampled_count * (
                TENSORFLOW_CALL_SECONDS + pass_count * product_seconds
            )
        else:  # A linear head computes every image's gradient, sampled or not.
            self._seconds_per_image += step_count * (LOOKUP_SECONDS + 2 * product_seconds)

    def wait_for_deadline(self) -> None:
        """Sleep until the deadline. A missed deadline is doubled until it is in the future."""
        if not self._capacity:
            return
        duration = FIXED_SECONDS + SAFETY_FACTOR * self._capacity * self._seconds_per_image
        elapsed = time.monotonic() - self._started_at
        if elapsed > duration:
            log.warning(
                "a reply missed its deadline of %.2f s; if this recurs, raise image_capacity", duration
            )
            duration *= 2 ** math.ceil(math.log2(elapsed / duration))
        time.sleep(max(0, self._started_at + duration - time.monotonic()))

    def _add_encoding(self, encoder: Encoder, decode_count: float, passes_per_decode: int) -> None:
        if self._capacity:
            pass_seconds = self._run_probe(lambda: _time_encoder(encoder))
            self._seconds_per_image += decode_count * (DECODE_SECONDS + passes_per_decode * pass_seconds)

    def _run_probe(self, probe: Callable[[], float]) -> float:
        """Return `probe()`. The time that it takes does not count against the deadline."""
        started_at = time.monotonic()
        result = probe()
        self._started_at += time.monotonic() - started_at
        return result


@lru_cache(8)
def _time_encoder(encoder: Encoder) -> float:
    pixels = np.zeros((encoder.image_size, encoder.image_size, 3), np.uint8)
    return _time_call(lambda: compute_embedding(encoder, pixels))


def _time_call(function: Callable[[], object]) -> float:
    """Return the median duration of five calls, in seconds."""
    durations = []
    for _ in range(5):
        started_at = time.perf_counter()
        function()
        durations.append(time.perf_counter() - started_at)
    return statistics.median(durations)
