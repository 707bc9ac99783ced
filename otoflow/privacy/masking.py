"""Pairwise masks that cancel in a sum modulo 2⁶⁴ (Bonawitz et al., CCS 2017), without dropout recovery.

Each site has a long-term Ed25519 identity key, which its peers pin, and an X25519 key for each run, which it
signs. Two sites expand their shared secret into a mask, which one adds and the other subtracts. No share of a
key is ever sent, so nobody can remove the masks of a site that is said to have dropped out.
"""

import json
from collections.abc import Mapping

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray
from pydantic import Field

from otoflow.privacy.clipping import BLOCK_SIZE
from otoflow.serialization import ImmutableModel

RingVector = NDArray[np.uint64]
PUBLIC_KEY_PATTERN = r"^[0-9a-f]{64}$"
_PROTOCOL = "otoflow.secure-aggregation.1"


class InvalidRunKeyError(Exception):
    """A run key is not the site's own, is not signed by a pinned identity key, or gives no shared secret."""


class SignedRunKey(ImmutableModel):
    """A site's public X25519 key for one run, and its signature over that key, its name and the plan."""

    public_key: str = Field(pattern=PUBLIC_KEY_PATTERN)
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")


def derive_public_identity(site_secret: bytes) -> str:
    """Return the public identity key, in hexadecimal, of the site whose ledger key is `site_secret`."""
    return _derive_identity_key(site_secret).public_key().public_bytes_raw().hex()


class PairwiseMasker:
    """One site's keys for one run.

    Args:
        site: The site's name.
        site_secret: The secret from which its private keys are derived.
        reservation_id: Unique to the run's charge, so that no other charge shares a mask with it.
        terms: The digest of the plan.
        pinned_keys: Each peer's public identity key, by site name.
    """

    def __init__(
        self, site: str, site_secret: bytes, reservation_id: str, terms: str, pinned_keys: Mapping[str, str]
    ) -> None:
        self._site = site
        self._terms = terms
        self._pinned_keys = pinned_keys
        run_seed = _derive_key(site_secret, "run key", reservation_id)
        self._private_key = X25519PrivateKey.from_private_bytes(run_seed)
        public_key = self._private_key.public_key().public_bytes_raw().hex()
        signature = _derive_identity_key(site_secret).sign(
            _encode_labels("signature", terms, site, public_key)
        )
        self.run_key = SignedRunKey(public_key=public_key, signature=signature.hex())
        self._verified_secrets: dict[str, tuple[SignedRunKey, bytes]] = {}

    def agree_secrets(self, run_keys: Mapping[str, SignedRunKey]) -> dict[str, bytes]:
        """Return the secret shared with each other site in `run_keys`, which must include this site's."""
        if run_keys.get(self._site) != self.run_key:
            raise InvalidRunKeyError(f"run_keys lacks the key of {self._site}")
        return {peer: self._agree_secret(peer, key) for peer, key in run_keys.items() if peer != self._site}

    def add_masks(self, values: RingVector, shared_secrets: Mapping[str, bytes], context: str) -> RingVector:
        """Return `values` plus one mask per peer. A mask cancels only if that peer uses the same `context`.

        A `context` must be used for one vector only.
        """
        masked = values.flatten()
        for peer, secret in shared_secrets.items():
            # With the names in the key, a peer that copies another's run key cannot cancel that one's mask.
            key = _derive_key(secret, "mask", *sorted([self._site, peer]), context)
            keystream = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None).encryptor()
            combine = np.add if self._site < peer else np.subtract
            for start in range(0, masked.size, BLOCK_SIZE):
                block = masked[start : start + BLOCK_SIZE]
                combine(block, np.frombuffer(keystream.update(bytes(block.nbytes)), "<u8"), out=block)
        return masked.reshape(values.shape)

    def _agree_secret(self, peer: str, run_key: SignedRunKey) -> bytes:
        verified = self._verified_secrets.get(peer)
        if verified and verified[0] == run_key:
            return verified[1]
        try:
            identity_key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self._pinned_keys[peer]))
            message = _encode_labels("signature", self._terms, peer, run_key.public_key)
            identity_key.verify(bytes.fromhex(run_key.signature), message)
            peer_key = X25519PublicKey.from_public_bytes(bytes.fromhex(run_key.public_key))
            secret = self._private_key.exchange(peer_key)
        except KeyError, InvalidSignature, ValueError:
            raise InvalidRunKeyError(f"the run key of {peer} is invalid") from None
        self._verified_secrets[peer] = (run_key, secret)
        return secret


def _derive_identity_key(site_secret: bytes) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(_derive_key(site_secret, "identity key"))


def _derive_key(secret: bytes, *labels: str) -> bytes:
    return HKDF(SHA256(), length=32, salt=_PROTOCOL.encode(), info=_encode_labels(*labels)).derive(secret)


def _encode_labels(*labels: str) -> bytes:
    """Return an unambiguous encoding of `labels`, prefixed by the protocol's name."""
    return json.dumps([_PROTOCOL, *labels]).encode()
