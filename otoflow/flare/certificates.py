"""Mutual-TLS credentials: a long-lived certificate authority, and a kit for each member of the federation.

A kit is four files in one flat directory, so that it fits a Kubernetes Secret. Its only settings are a name
and an address: what a site allows is decided by the code installed there, not by the kit's issuer.
"""

import re
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email import message_from_bytes
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from filelock import FileLock
from nvflare.lighter.utils import Identity, generate_cert, generate_keys, serialize_cert, serialize_pri_key

from otoflow.errors import OtoflowError
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import write_atomically

PROJECT_NAME = "otoflow"
SERVER_NAME = "otoflow-server"
ADMIN_NAME = "coordinator@otoflow.invalid"
ADMIN_ROLE = "lead"
CA_FILE = "ca.pem"
CERT_FILE = "cert.pem"
KEY_FILE = "key.pem"
KIT_FILE = "kit.json"

Role = Literal["server", "site", "admin"]

# The server signs the sites' session tokens, so a new key at renewal would invalidate running sessions.
_SERVER_KEY_FILE = "server-key.pem"
_AUTHORITY_VALIDITY_DAYS = 20 * 365
# Certificates are backdated, so that a member whose clock is behind accepts them immediately.
_CLOCK_SKEW_TOLERANCE = timedelta(hours=1)
_RESERVED_NAMES = {"server", "all", PROJECT_NAME, SERVER_NAME}


def check_site_name(name: str) -> str:
    """Return `name` if it is valid in a certificate subject, a directory name and a Kubernetes namespace."""
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name) or name in _RESERVED_NAMES:
        raise OtoflowError(
            f"{name!r} cannot name a site: use up to 40 lower-case letters, digits and hyphens, starting "
            f"with a letter, other than {', '.join(sorted(_RESERVED_NAMES))}"
        )
    return name


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of an `address` of the form HOST:PORT."""
    match = re.fullmatch(r"([A-Za-z0-9.-]+):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise OtoflowError(
            f"{address!r} is not a server's address: write HOST:PORT, such as flare.example:8002"
        )
    return match[1], int(match[2])


class _KitMetadata(VersionedDocument):
    FORMAT = "otoflow-kit"
    VERSION = 1
    role: Role
    name: str
    address: str
    removed_sites: tuple[str, ...] = ()


class _AuthorityState(VersionedDocument):
    FORMAT = "otoflow-authority"
    VERSION = 1
    address: str
    sites: tuple[str, ...] = ()
    removed_sites: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kit:
    """A directory with one member's certificate, private key, root certificate and metadata."""

    directory: Path
    role: Role
    name: str
    address: str
    removed_sites: tuple[str, ...]

    @classmethod
    def open(cls, directory: Path, role: Role | None = None) -> Self:
        """Return the kit in `directory`. Raise if it is incomplete, or if `role` is given and differs."""
        directory = directory.expanduser().absolute()
        required_files = (KIT_FILE, CA_FILE, CERT_FILE, KEY_FILE)
        missing_files = [name for name in required_files if not (directory / name).is_file()]
        if missing_files:
            raise OtoflowError(f"{directory} is not a federation kit: it lacks {', '.join(missing_files)}")
        metadata = _KitMetadata.from_file(directory / KIT_FILE)
        if role and metadata.role != role:
            raise OtoflowError(
                f"{directory} is the kit of the {metadata.role} {metadata.name}; give the {role}'s kit"
            )
        if metadata.role == "site":
            check_site_name(metadata.name)
        return cls(directory, **dict(metadata))

    def read_expiry_time(self) -> datetime:
        return x509.load_pem_x509_certificate((self.directory / CERT_FILE).read_bytes()).not_valid_after_utc

    def check_not_expired(self) -> None:
        expiry = self.read_expiry_time()
        if expiry < datetime.now(UTC):
            raise OtoflowError(
                f"the certificate in {self.directory} expired on {expiry:%Y-%m-%d}; have it renewed"
            )

    def perform_handshake(self, timeout: float = 10) -> datetime | None:
        """Check that each side accepts the other's certificate. Return the server's Date header, if any."""
        self.check_not_expired()
        context = ssl.create_default_context(cafile=self.directory / CA_FILE)
        context.load_cert_chain(self.directory / CERT_FILE, self.directory / KEY_FILE)
        try:
            with (
                socket.create_connection(split_address(self.address), timeout) as tcp_socket,
                context.wrap_socket(tcp_socket, server_hostname=SERVER_NAME) as tls_socket,
            ):
                # Under TLS 1.3 a client detects that its certificate was rejected only when it reads.
                tls_socket.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
                response = tls_socket.recv(4096)
        except ssl.SSLCertVerificationError as error:
            raise OtoflowError(
                f"the server at {self.address} is not this federation's ({error.verify_message}); check "
                f"the address, this machine's clock, and that {self.directory} is the right kit"
            ) from None
        except ssl.SSLError, ConnectionResetError, BrokenPipeError:
            response = b""
        except OSError as error:
            raise OtoflowError(
                f"cannot reach the federation server at {self.address} ({error}); check that it is running "
                "and that the firewall allows the connection"
            ) from None
        if not response:
            raise OtoflowError(f"the server at {self.address} refused the certificate in {self.directory}")
        date_header = message_from_bytes(response.partition(b"\n")[2])["Date"]
        return parsedate_to_datetime(date_header) if date_header else None


class CertificateAuthority:
    """A certificate authority that issues kits. Reissuing a kit renews it and affects no other kit."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._state_file = directory / "authority.json"
        if not self._state_file.is_file():
            raise OtoflowError(
                f"{directory} holds no federation authority; give the directory created at installation"
            )

    @classmethod
    def create(cls, directory: Path, address: str) -> Self:
        """Create and return an authority for the server that members will reach at `address`."""
        split_address(address)
        if (directory / "authority.json").exists():
            raise OtoflowError(
                f"{directory} already holds an authority; a new one would invalidate every kit"
            )
        key, public_key = generate_keys()
        identity = Identity(PROJECT_NAME)
        valid_from = datetime.now(UTC) - _CLOCK_SKEW_TOLERANCE
        root_certificate = generate_cert(
            identity, identity, key, public_key, _AUTHORITY_VALIDITY_DAYS, True, not_valid_before=valid_from
        )
        _write_private_files(
            directory,
            {
                KEY_FILE: serialize_pri_key(key),
                _SERVER_KEY_FILE: serialize_pri_key(generate_keys()[0]),
                CA_FILE: serialize_cert(root_certificate),
                "authority.json": _AuthorityState(address=address).to_json(),
            },
        )
        return cls(directory)

    @property
    def address(self) -> str:
        return self._read_state().address

    @property
    def sites(self) -> tuple[str, ...]:
        return self._read_state().sites

    def issue_server(self, kit_directory: Path, days: int = 365) -> Kit:
        """Write and return the server's kit, which lists the removed sites."""
        removed_sites = self._read_state().removed_sites
        return self._issue_kit(
            kit_directory,
            _KitMetadata(role="server", name=SERVER_NAME, address=self.address, removed_sites=removed_sites),
            days,
        )

    def issue_admin(self, kit_directory: Path, address: str | None = None, days: int = 365) -> Kit:
        """Write and return the coordinator's kit. `address` overrides the server's address."""
        return self._issue_kit(
            kit_directory, _KitMetadata(role="admin", name=ADMIN_NAME, address=address or self.address), days
        )

    def issue_site(self, name: str, kit_directory: Path, address: str | None = None, days: int = 365) -> Kit:
        """Write and return the kit of site `name`, valid for `days`.

        `address` overrides the server's address, for example for a site outside the server's cluster.
        """
        with self._create_lock():
            state = self._read_state()
            if check_site_name(name) in state.removed_sites:
                raise OtoflowError(
                    f"site {name} was removed, and its old certificate would work again under that name; "
                    "choose another (its ledger stays with its images)"
                )
            kit = self._issue_kit(
                kit_directory, _KitMetadata(role="site", name=name, address=address or state.address), days
            )
            self._write_state(state.replace(sites=sorted({*state.sites, name})))
        return kit

    def remove_site(self, name: str) -> None:
        """Record site `name` as removed. The server rejects it once the server's kit has been reissued."""
        with self._create_lock():
            state = self._read_state()
            if name not in state.sites + state.removed_sites:
                raise OtoflowError(
                    f"there is no site {name}; the sites are {', '.join(state.sites) or 'none'}"
                )
            self._write_state(
                state.replace(
                    sites=sorted(set(state.sites) - {name}),
                    removed_sites=sorted({*state.removed_sites, name}),
                )
            )

    def _create_lock(self) -> FileLock:
        return FileLock(self.directory / "authority.lock")

    def _read_state(self) -> _AuthorityState:
        return _AuthorityState.from_file(self._state_file)

    def _write_state(self, state: _AuthorityState) -> None:
        write_atomically(self._state_file, state.to_json())

    def _load_private_key(self, name: str) -> PrivateKeyTypes:
        return load_pem_private_key((self.directory / name).read_bytes(), password=None)

    def _issue_kit(self, kit_directory: Path, metadata: _KitMetadata, days: int) -> Kit:
        split_address(metadata.address)
        root_certificate = (self.directory / CA_FILE).read_bytes()
        key = self._load_private_key(_SERVER_KEY_FILE) if metadata.role == "server" else generate_keys()[0]
        now = datetime.now(UTC)
        certificate = generate_cert(
            Identity(metadata.name, PROJECT_NAME, ADMIN_ROLE if metadata.role == "admin" else None),
            Identity(PROJECT_NAME),
            self._load_private_key(KEY_FILE),
            key.public_key(),
            not_valid_before=now - _CLOCK_SKEW_TOLERANCE,
            not_valid_after=min(
                now + timedelta(days), x509.load_pem_x509_certificate(root_certificate).not_valid_after_utc
            ),
        )
        _write_private_files(
            kit_directory,
            {
                CA_FILE: root_certificate,
                KEY_FILE: serialize_pri_key(key),
                CERT_FILE: serialize_cert(certificate),
                KIT_FILE: metadata.to_json(),
            },
        )
        return Kit.open(kit_directory)


def _write_private_files(directory: Path, files: dict[str, bytes]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    for name, data in files.items():
        write_atomically(directory / name, data)
        (directory / name).chmod(0o600)
