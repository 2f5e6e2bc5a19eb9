"""Compiled kernels on disk.

An entry is the SHA-256 of its content, then the content, and appears by an atomic rename. No lock
is taken, so concurrent processes and forks cannot block each other: at worst they compile twice.
"""

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path

_logger = logging.getLogger("jaxplay")
_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    """Follows the XDG convention, since kernels are compiled on Linux only."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JAXPLAY_CACHE_DIR") or Path(user_cache, "jaxplay"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, built and stored if it is missing or damaged."""
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
    content = _read(path)
    if content is None:
        content = build()
        _write(path, content)
    return content


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def _write(path: Path, content: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    except OSError as error:
        _logger.info("Kernel not cached (%s). JAXPLAY_CACHE_DIR moves the cache.", error)
        with contextlib.suppress(OSError):
            draft.unlink()
