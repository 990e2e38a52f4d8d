"""Keeps compiled kernels from one run to the next. Whatever is wrong with the folder only costs a compilation."""

import os
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_MOST_BYTES = 256 << 20
_SUFFIX = ".cubin"


class DiskCache:
    """An entry starts with a checksum of its key and its contents, and appears whole or not at all."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        with suppress(OSError, RuntimeError):  # the latter, where there is no home
            base = os.environ.get("ORT_OPS_CACHE") or Path(
                os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ort-ops"
            )
            (folder := Path(base, "kernels")).mkdir(0o700, parents=True, exist_ok=True)
            # Anyone else who could write here could have us run their code.
            if folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o077:
                self._folder = folder

    def read(self, key: str) -> bytes | None:
        if self._folder is not None:
            with suppress(OSError):
                stored = (path := self._folder / (key + _SUFFIX)).read_bytes()
                if stored[:32] == _checksum(key, stored[32:]):
                    os.utime(path)
                    return stored[32:]
        return None

    def write(self, key: str, contents: bytes) -> None:
        if self._folder is not None:
            with suppress(OSError):
                with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=self._folder, delete=False) as file:
                    file.write(_checksum(key, contents) + contents)
                os.replace(file.name, self._folder / (key + _SUFFIX))

    def prune(self) -> None:
        """Remove the entries that have gone unused for longest, down to the limit."""
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}") if self._folder else ():
            with suppress(OSError):
                entries.append((path.stat(), path))
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (total := total + status.st_size) > _MOST_BYTES:
                with suppress(OSError):
                    path.unlink()


def _checksum(key: str, contents: bytes) -> bytes:
    return sha256(key.encode() + contents).digest()
