"""End-to-end encrypted messages between the running replicas of a server, relayed by the store.

Each replica has an X25519 key that exists only in its memory, and announces the public key in the name of
an empty heartbeat object. A message is encrypted to one replica with HPKE (RFC 9180), which deletes it on
reading. Nothing in the store or in a backup can decrypt it. On S3, heartbeats and messages are also bound
to the replicas' secret key, so another account that can write the bucket cannot act as a replica.
"""

import hmac
import os
import re
import time
import uuid
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from otoflow.storage.store import Store

REPLICAS_PREFIX = "monitoring/replicas"
HEARTBEAT_SECONDS = 15
EXPIRY_SECONDS = 60
"""The age at which any replica deletes a heartbeat or an unread message."""

_KEY_PATTERN = re.compile(
    rf"{REPLICAS_PREFIX}/(?P<replica_id>[0-9a-f]{{64}})\.(?P<kind>heartbeat|message)\.[0-9a-f]+\.(?P<time>[0-9]+)"
)
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class ReplicaChannel:
    """One replica's connection to the others with the same `group_id`. It is not thread-safe."""

    def __init__(self, store: Store, group_id: str) -> None:
        self._store = store
        self._private_key = X25519PrivateKey.generate()
        self.replica_id = self._private_key.public_key().public_bytes_raw().hex()
        shared_secret = os.getenv("AWS_SECRET_ACCESS_KEY", "") if store.uri.startswith("s3://") else ""
        self._context = f"{group_id}/{shared_secret}".encode()

    def poll_store(self) -> tuple[set[str], list[bytes]]:
        """Renew the heartbeat, and return the other replicas' ids and the new messages to this one."""
        peer_ids = set()
        messages = []
        has_heartbeat = False
        for match in self._list_objects():
            timestamp = int(match["time"])
            age = time.time() - timestamp
            is_own = match["replica_id"] == self.replica_id
            if abs(age) > EXPIRY_SECONDS:  # Negative if the writer's clock was ahead.
                self._store.delete(match.string)
            elif is_own and match["kind"] == "message":
                with suppress(FileNotFoundError, InvalidTag):  # Expired, or sent with another S3 key.
                    ciphertext = self._store.read(match.string)
                    messages.append(_SUITE.decrypt(ciphertext, self._private_key, self._context))
                self._store.delete(match.string)
            elif is_own:
                has_heartbeat |= age < HEARTBEAT_SECONDS
            elif hmac.compare_digest(match.string, self._build_heartbeat_key(match["replica_id"], timestamp)):
                peer_ids.add(match["replica_id"])
        if not has_heartbeat:
            key = self._build_heartbeat_key(self.replica_id, int(time.time()))
            self._store.write(key, b"", durable=False)
        return peer_ids, messages

    def send_message(self, peer_id: str, message: bytes) -> None:
        public_key = X25519PublicKey.from_public_bytes(bytes.fromhex(peer_id))
        ciphertext = _SUITE.encrypt(message, public_key, self._context)
        key = f"{REPLICAS_PREFIX}/{peer_id}.message.{uuid.uuid4().hex}.{int(time.time())}"
        self._store.write(key, ciphertext, durable=False)

    def close(self) -> None:
        """Delete this replica's heartbeats and unread messages."""
        for match in self._list_objects():
            if match["replica_id"] == self.replica_id:
                self._store.delete(match.string)

    def _list_objects(self) -> list[re.Match[str]]:
        return list(filter(None, map(_KEY_PATTERN.fullmatch, self._store.keys(REPLICAS_PREFIX))))

    def _build_heartbeat_key(self, replica_id: str, timestamp: int) -> str:
        """Return a heartbeat's store key, whose tag authenticates its group, public key and time."""
        tag = hmac.new(self._context, f"{replica_id}.{timestamp}".encode(), "sha256").hexdigest()
        return f"{REPLICAS_PREFIX}/{replica_id}.heartbeat.{tag}.{timestamp}"
