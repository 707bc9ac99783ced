"""A network as plain arrays, which is the only form in which a site accepts one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from otoflow.config.recipe import Recipe
from otoflow.privacy.clipping import Array, Arrays

BIAS_INPUT = 0.1
"""The constant input of a linear head in training, beside features of unit length. It is small so that
the bias takes little of a clipped gradient."""


def compute_gram_matrix(basis: Array) -> Array:
    """Return the Gram matrix [K, K] of `basis` [D, K], in float64."""
    basis_float64 = basis.astype(np.float64)
    return basis_float64.T @ basis_float64


def compute_basis_coefficients(basis: Array, vectors: Array) -> Array:
    """Return the least-squares coefficients [K, L] of `vectors` [D, L] in `basis` [D, K]."""
    return np.linalg.solve(compute_gram_matrix(basis), basis.T @ vectors.astype(np.float64))


@dataclass(frozen=True)
class NetworkParameters:
    """A head on the features `embedding * scale + offset`, and the encoder's weights if it was fine-tuned."""

    scale: Array
    offset: Array
    kernel: Array
    bias: Array
    hidden_kernel: Array | None = None
    hidden_bias: Array | None = None
    encoder: Array | None = None
    """The encoder's trainable variables, flattened and concatenated."""
    statistics: Array | None = None
    """[2, channels]: the means and variances of its batch normalisations, if those were learnt."""

    @classmethod
    def create_untrained(cls, recipe: Recipe, width: int, label_count: int) -> Self:
        """Return an untrained head with identity standardisation."""
        hidden_units = recipe.head.hidden_units
        network = cls(
            np.ones(width),
            np.zeros(width),
            np.zeros((hidden_units or width, label_count)),
            np.zeros(label_count),
        )
        if not hidden_units:
            return network
        hidden_kernel = np.random.default_rng(recipe.seed).normal(0, width**-0.5, (width, hidden_units))
        return replace(network, hidden_kernel=hidden_kernel, hidden_bias=np.zeros(hidden_units))

    def to_arrays(self) -> Arrays:
        """Return the fields that are set as float32 arrays, by field name."""
        return {
            name: np.asarray(values, np.float32) for name, values in vars(self).items() if values is not None
        }

    @property
    def layers(self) -> list[Array]:
        """The head's variables, in Keras's order."""
        ordered = (self.hidden_kernel, self.hidden_bias, self.kernel, self.bias)
        return [values for values in ordered if values is not None]

    def compute_logits(self, embeddings: Array) -> Array:
        """Return the logits [N, L] of `embeddings` [N, D]."""
        return self._apply_head(embeddings * self.scale + self.offset)

    def compute_mean_image_logits(self) -> Array:
        """Return the logits [L] of the mean image."""
        return self._apply_head(np.zeros_like(self.offset))

    def _apply_head(self, inputs: Array) -> Array:
        if self.hidden_kernel is not None and self.hidden_bias is not None:
            inputs = np.maximum(inputs @ self.hidden_kernel + self.hidden_bias, 0)
        return inputs @ self.kernel + self.bias

    def flatten_weights(self, basis: Array | None) -> Array:
        """Return the trainable weights as one vector. A lone linear head is expressed in any `basis` [D,
        K].
        """
        if self.encoder is None and self.hidden_kernel is None:
            kernel = self.kernel if basis is None else compute_basis_coefficients(basis, self.kernel)
            return np.vstack([kernel, self.bias / BIAS_INPUT]).T.astype(np.float32).ravel()
        parts = self.layers if self.encoder is None else [self.encoder, *self.layers]
        return np.concatenate([part.ravel() for part in parts], dtype=np.float32)

    def with_weights(self, weights: Array, basis: Array | None) -> Self:
        """Return a copy with `weights`, a vector in the layout of `flatten_weights`."""
        if self.encoder is None and self.hidden_kernel is None:
            matrix = weights.reshape(len(self.bias), -1).T
            kernel = matrix[:-1] if basis is None else basis @ matrix[:-1]
            return replace(self, kernel=kernel, bias=matrix[-1] * BIAS_INPUT)
        names = ("encoder", "hidden_kernel", "hidden_bias", "kernel", "bias")
        shapes = {name: getattr(self, name).shape for name in names if getattr(self, name) is not None}
        parts = np.split(weights, np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1])
        updates = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        return replace(self, **updates)
