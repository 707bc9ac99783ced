"""A float32 array as a field of a JSON document. Base64 parses far faster than a list of numbers."""

import base64
import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, NonNegativeInt, model_validator

from otoflow.serialization import ImmutableModel


class PackedArray(ImmutableModel):
    shape: tuple[NonNegativeInt, ...]
    data: str = Field(repr=False)
    """The little-endian float32 values in row-major order, as base64."""

    @classmethod
    def from_array(cls, values: ArrayLike) -> Self:
        array = np.asarray(values, "<f4")
        return cls(shape=array.shape, data=base64.b64encode(array.tobytes()).decode())

    def to_array(self) -> NDArray[np.float32]:
        return np.frombuffer(base64.b64decode(self.data, validate=True), "<f4").reshape(self.shape)

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if not np.isfinite(self.to_array()).all():
            raise ValueError(f"data must hold {math.prod(self.shape)} finite values")
        return self
