"""The network's input and outputs for one image, before postprocessing."""

from dataclasses import dataclass
from functools import cached_property

from otoflow.array_types import Floats
from otoflow.images.decode import Pixels
from otoflow.images.quality import ImageQuality, measure_quality


@dataclass(frozen=True)
class InferenceOutput:
    pixels: Pixels
    logits: Floats
    embedding: Floats

    @cached_property
    def quality(self) -> ImageQuality:
        return measure_quality(self.pixels)
