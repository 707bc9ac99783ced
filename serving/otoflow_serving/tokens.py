"""Named, revocable tokens. Only their hashes are stored."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

from filelock import FileLock
from pydantic import Field

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow.serialization import ImmutableModel, VersionedDocument, compute_sha256
from otoflow.storage.permissions import create_private_directory
from otoflow.storage.store import write_atomically

NAME_PATTERN = r"^\w[\w.-]{0,62}$"


class AccessToken(ImmutableModel):
    name: str = Field(pattern=NAME_PATTERN)
    site: str = Field(pattern=NAME_PATTERN)
    operator: bool = False
    """Whether it may read the metrics, which cover every site."""
    created: datetime
    sha256: str = Field(min_length=1)


class _TokenList(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.tokens"
    VERSION: ClassVar[int] = 1

    tokens: tuple[AccessToken, ...] = ()


def _get_revocation_path(token: AccessToken) -> Path:
    """Return a path in the state directory, which restoring a backup does not roll back."""
    return settings.get_state_directory() / "revoked-tokens" / compute_sha256(token.sha256.encode())


def _is_revoked(token: AccessToken) -> bool:
    return _get_revocation_path(token).exists()


class TokenFile:
    """The token file. It is reloaded when it changes, so adding or revoking a token needs no restart."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Path(
            os.environ.get("OTOFLOW_TOKENS") or settings.get_home_directory() / "tokens.json"
        )
        # The file's stamp and its tokens, in one attribute so that threads replace them together.
        self._cache: tuple[object, dict[str, AccessToken]] = (None, {})

    def add_token(self, name: str, site: str, operator: bool = False) -> str:
        """Create a token and return its secret, which cannot be recovered later."""
        secret = f"oto_{secrets.token_urlsafe(32)}"
        values = {"name": name, "site": site, "operator": operator, "sha256": compute_sha256(secret.encode())}
        token = AccessToken.from_values(values | {"created": datetime.now(UTC)}, "token")
        with self._edit_tokens() as tokens:
            if tokens.setdefault(name, token) is not token:
                raise OtoflowError(f'a token is already named "{name}"; revoke it or choose another name')
        return secret

    def revoke_token(self, name: str) -> None:
        """Remove the token `name`, and record the revocation so that a restore cannot undo it."""
        with self._edit_tokens() as tokens:
            token = tokens.pop(name, None)
            if token is None:
                raise OtoflowError(f'no token is named "{name}"; `otoflow token list` shows their names')
        try:
            write_atomically(_get_revocation_path(token), b"", private=True)
        except OSError as error:
            raise OtoflowError(
                f'the token "{name}" is revoked, but restoring a backup would bring it back: {error}; '
                "make that directory writable, or set XDG_STATE_HOME"
            ) from None

    def remove_revoked(self) -> None:
        """Rewrite a backed-up or restored file without the tokens that were revoked since."""
        if self.path.exists() and any(map(_is_revoked, _TokenList.from_file(self.path).tokens)):
            with self._edit_tokens():
                pass

    def list_tokens(self) -> list[AccessToken]:
        """Return the tokens that are not revoked."""
        return list(self._get_tokens_by_hash().values())

    def find_token(self, secret: str) -> AccessToken | None:
        """Return the token whose secret is `secret`, or None."""
        return self._get_tokens_by_hash().get(compute_sha256(secret.encode()))

    def _get_tokens_by_hash(self) -> dict[str, AccessToken]:
        try:
            file_stat = self.path.stat()
        except FileNotFoundError:
            return {}
        stamp = (file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size)
        if stamp != self._cache[0]:
            document = _TokenList.from_json(self.path.read_bytes(), str(self.path))
            tokens = {token.sha256: token for token in document.tokens if not _is_revoked(token)}
            self._cache = (stamp, tokens)
        return self._cache[1]

    @contextmanager
    def _edit_tokens(self) -> Iterator[dict[str, AccessToken]]:
        """Yield the tokens by name under the file lock, then write them back."""
        create_private_directory(self.path.parent)
        with FileLock(f"{self.path}.lock"):
            tokens = {token.name: token for token in self.list_tokens() if not _is_revoked(token)}
            yield tokens
            write_atomically(self.path, _TokenList(tokens=tuple(tokens.values())).to_json())
