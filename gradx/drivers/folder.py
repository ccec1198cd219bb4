"""A checkpoint folder: `gradx.json`, and the one snapshot that it points to.

Replacing `gradx.json` is what commits a snapshot. That happens once the snapshot is on the disk and has been read
back, and the older one goes only after that. So a kill or a power cut at any moment leaves one whole checkpoint.
"""

import contextlib
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from gradx.drivers import format_1
from gradx.drivers.fingerprints import differences

VERSION = 2
_MANIFEST, _DRAFT, _LOCK = "gradx.json", "gradx.json.tmp", ".gradx.lock"
_SNAPSHOT = re.compile(r"snapshot-\d+(\.npz|\.orbax-checkpoint-tmp.*)?")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]")  # `Path` leaves one slash of the two.
_MADE_BY_THE_SYSTEM = {"lost+found", "System Volume Information", "$RECYCLE.BIN", "desktop.ini", "Thumbs.db"}


class CheckpointError(ValueError):
    """A checkpoint folder cannot be used. It has been left as it was."""


class Folder:
    """One study's checkpoints. As a context manager, it keeps other runs out.

    Attributes:
        version: The format of what it held when it was opened.
        saved_study: The description of the study that it held then, if any.
    """

    def __init__(self, path: Any, kind: str) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"checkpoint_dir must be the path of a folder, but is {path!r}.")
        if _URL.match(os.fspath(path)):
            raise CheckpointError(
                f"checkpoint_dir must be a local or mounted folder, but is {path!r}. Mount the bucket, or copy it."
            )
        self.path = Path(path).expanduser().resolve()
        self.version, self.saved_study = VERSION, dict[str, Any]()
        self._header: dict[str, Any] = {"format": "gradx", "version": VERSION, "kind": kind}
        self._snapshot: dict[str, Any] | None = None
        self._held, self._cost = contextlib.ExitStack(), 0.0
        self._opened = self._saved = time.monotonic()

    def __enter__(self) -> "Folder":
        if self.path.exists() and not self.path.is_dir():
            raise self.refusal("is a file, not a folder")
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in new:
            _sync_entries(folder.parent)
        self._read_manifest()  # So that not even a lock is left in a folder that is refused.
        with contextlib.ExitStack() as stack:
            if os.access(self.path, os.W_OK):
                stack.enter_context(self._lock())
            if (manifest := self._read_manifest()) and manifest["snapshot"]:
                self.version, self.saved_study = manifest["version"], manifest["study"]
                self._snapshot = manifest["snapshot"]
            self._held = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def _lock(self) -> Any:
        import filelock

        try:
            return filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise self.refusal("is in use by another run") from None

    def load(
        self, study: dict[str, Any], as_saved: dict[str, Any] | None = None
    ) -> dict[str, np.ndarray] | None:
        """The saved arrays, or None if the study is new, in which case the folder is claimed for it.

        `as_saved` describes the study in the terms of an older format, if the folder has one.
        """
        self.claim(study)
        self.require_same(differences(self.saved_study, as_saved or study))
        return self.read()

    def claim(self, study: dict[str, Any]) -> None:
        """Describes the study that later saves belong to."""
        self._header["study"] = study
        if self._snapshot is None:
            self._commit(None)

    def read(self) -> dict[str, np.ndarray] | None:
        return self._read(self._snapshot, self.version) if self._snapshot else None

    def require_same(self, changed: list[str]) -> None:
        if changed:
            raise self.refusal(f"holds a different study, which differs in {', '.join(changed)}")

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"checkpoint_dir {str(self.path)!r} {reason}. It has been left untouched. "
            "To start afresh, pass another folder."
        )

    def seconds_left(self, every_seconds: float | None = None) -> float:
        """Until the next save. By default, saves take at most 5% of the time, and thin to one a minute."""
        now = time.monotonic()
        if every_seconds is None:
            every_seconds = max(1.0, 20 * self._cost, min(60.0, (now - self._opened) / 10))
        return self._saved + every_seconds - now

    def save(self, arrays: dict[str, np.ndarray]) -> None:
        began = time.monotonic()
        entries = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "crc32": _checksum(array)}
            for name, array in arrays.items()
        ]
        snapshot = {"number": self._snapshot["number"] + 1 if self._snapshot else 1, "arrays": entries}
        file = self._file(snapshot, VERSION)
        _write(file, lambda stream: np.savez(stream, *arrays.values()))
        self._read(snapshot, VERSION, keep=False)
        _sync_entries(self.path)
        self._snapshot = snapshot  # Even if Ctrl-C comes next, this number is not used again.
        self._commit(snapshot)
        for entry in self.path.iterdir():
            if _SNAPSHOT.fullmatch(entry.name) and entry != file:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        self._saved = time.monotonic()
        self._cost = self._saved - began

    def _file(self, snapshot: dict[str, Any], version: int) -> Path:
        return self.path / f"snapshot-{snapshot['number']}{'.npz' * (version > 1)}"

    def _commit(self, snapshot: dict[str, Any] | None) -> None:
        manifest = {**self._header, "snapshot": snapshot}
        text = json.dumps({**manifest, "crc32": _manifest_checksum(manifest)})
        _write(self.path / _DRAFT, lambda stream: stream.write(text.encode()))
        os.replace(self.path / _DRAFT, self.path / _MANIFEST)
        _sync_entries(self.path)

    def _read_manifest(self) -> dict[str, Any] | None:
        if not (self.path / _MANIFEST).exists():
            names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith(".")}
            if others := sorted(names - _MADE_BY_THE_SYSTEM - {_DRAFT}):
                raise self.refusal(f"holds {others[0]!r} but no {_MANIFEST}, so it is damaged or not gradx's")
            return None
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
            version, checksum = manifest["version"], manifest.pop("crc32", None)
        except (ValueError, KeyError, TypeError) as error:
            raise self.refusal(f"is damaged: {_MANIFEST} cannot be read ({error!r})") from None
        if version not in range(1, VERSION + 1):
            raise self.refusal(f"has format version {version}, but this gradx reads up to version {VERSION}")
        if checksum != _manifest_checksum(manifest):
            raise self.refusal(f"is damaged: {_MANIFEST} does not match its checksum")
        if manifest["snapshot"] and manifest["kind"] != self._header["kind"]:
            raise self.refusal(f"holds a different study: a {manifest['kind']}, not a {self._header['kind']}")
        return manifest

    def _read(self, snapshot: dict[str, Any], version: int, keep: bool = True) -> dict[str, np.ndarray]:
        file, entries, arrays = self._file(snapshot, version), snapshot["arrays"], {}
        stored = (format_1.read_arrays if version == 1 else _read_arrays)(file, entries)
        for entry in entries:
            try:
                array = next(stored)
            except ImportError:
                raise
            except Exception as error:  # Zip files and TensorStore raise many types.
                raise self.refusal(
                    f"is damaged: {file.name} cannot be read ({type(error).__name__})"
                ) from error
            if _checksum(array) != entry["crc32"]:
                raise self.refusal(
                    f"is damaged: {entry['name']!r} in {file.name} does not match its checksum"
                )
            if keep:
                arrays[entry["name"]] = array.view(
                    jnp.dtype(entry["dtype"])
                )  # NumPy stores bfloat16 as bytes.
        return arrays


def _read_arrays(file: Path, entries: list[dict[str, Any]]) -> Iterator[np.ndarray]:
    with open(file, "rb") as stream, np.load(stream) as stored:
        yield from (stored[f"arr_{index}"] for index in range(len(entries)))


def _write(path: Path, fill: Callable[[IO[bytes]], Any]) -> None:
    try:
        with open(path, "wb") as stream:
            fill(stream)
            stream.flush()
            os.fsync(stream.fileno())
    except BaseException:
        path.unlink(missing_ok=True)  # On a full disk, it would block the next attempt too.
        raise


def _sync_entries(folder: Path) -> None:
    """Makes the names in a folder outlast a power cut. Windows and some network mounts cannot, and need not."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ravel(array).view(np.uint8).data)


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
