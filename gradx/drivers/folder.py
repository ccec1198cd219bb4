"""A checkpoint folder: `gradx.json`, and the snapshots that it points to.

Replacing `gradx.json` is what commits a snapshot. That happens once the snapshot is on the disk and has been read
back, and older ones go only after that. So a kill or a power cut at any moment leaves one whole checkpoint.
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

from gradx.drivers.fingerprints import differences

VERSION = 3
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
        snapshots: The "last" snapshot's entry in `gradx.json`, and any others that are kept, by name.
    """

    def __init__(self, path: Any, kind: str | None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"checkpoint_dir must be the path of a folder, but is {path!r}.")
        if _URL.match(os.fspath(path)):
            raise CheckpointError(
                f"checkpoint_dir must be a local or mounted folder, but is {path!r}. Mount the bucket, or copy it."
            )
        self.path = Path(path).expanduser().resolve()
        self.version, self.saved_study = VERSION, dict[str, Any]()
        self._header: dict[str, Any] = {"format": "gradx", "version": VERSION, "kind": kind}
        self.snapshots: dict[str, dict[str, Any]] = {}
        self._written = 0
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
            if self.is_writable:
                stack.enter_context(self._lock())
            self._look()
            self._held = stack.pop_all()
        return self

    def _look(self) -> dict[str, Any] | None:
        if (manifest := self._read_manifest()) and manifest["snapshot"]:
            self.version, self.saved_study = manifest["version"], manifest["study"]
            self.snapshots = {"last": manifest["snapshot"], **manifest.get("kept", {})}
            self._written = max(one["number"] for one in self.snapshots.values())
        return manifest

    @property
    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    def assume(self, defaults: dict[str, Any]) -> None:
        """Says what a study of an older format, which did not describe these, had for them."""
        if self.saved_study:
            self.saved_study = defaults | self.saved_study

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
        if not self.snapshots:
            self._commit({})

    def read(self, which: str = "last") -> dict[str, np.ndarray] | None:
        return self._read(self.snapshots[which], self.version) if self.snapshots else None

    def require_same(self, changed: list[str]) -> None:
        if changed:
            raise self.refusal(f"holds a different study, which differs in {', '.join(changed)}")

    def refusal(self, reason: str) -> CheckpointError:
        if self._header["kind"] is None:
            return CheckpointError(f"{str(self.path)!r} {reason}.")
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

    @contextlib.contextmanager
    def saving(self) -> Iterator[dict[str, dict[str, Any]]]:
        """Gives `snapshots` to change. If the block ends well they are committed, and all others are removed."""
        began, snapshots = time.monotonic(), dict(self.snapshots) if self.version == VERSION else {}
        yield snapshots
        _sync_entries(self.path)
        self._commit(snapshots)
        self.snapshots, self.version = snapshots, VERSION
        wanted = {self._file(one, VERSION) for one in snapshots.values()}
        for entry in self.path.iterdir():
            if _SNAPSHOT.fullmatch(entry.name) and entry not in wanted:
                # On Windows a reader holds it. The next save tries again.
                with contextlib.suppress(PermissionError):
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        self._saved = time.monotonic()
        self._cost = self._saved - began

    def write(self, arrays: dict[str, np.ndarray], **notes: Any) -> dict[str, Any]:
        """Writes a snapshot's file, and returns its entry."""
        entries = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "crc32": _checksum(array)}
            for name, array in arrays.items()
        ]
        self._written += 1  # Even if Ctrl-C comes next, this number is not used again.
        snapshot = {"number": self._written, "arrays": entries, **notes}
        _write(self._file(snapshot, VERSION), lambda stream: np.savez(stream, *arrays.values()))
        self._read(snapshot, VERSION, keep=False)
        return snapshot

    def _file(self, snapshot: dict[str, Any], version: int) -> Path:
        return self.path / f"snapshot-{snapshot['number']}{'.npz' * (version > 1)}"

    def _commit(self, snapshots: dict[str, dict[str, Any]]) -> None:
        kept = {name: one for name, one in snapshots.items() if name != "last"}
        manifest = {**self._header, "snapshot": snapshots.get("last"), "kept": kept}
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
        if manifest["snapshot"] and self._header["kind"] not in (None, manifest["kind"]):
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


def read_snapshot(path: Any, which: str) -> tuple[str, dict[str, np.ndarray]]:
    """The kind of a folder and one of its snapshots. It takes no lock, so a run may save meanwhile."""
    folder = Folder(path, None)
    if not (folder.path / _MANIFEST).is_file():
        fault = f"has no {_MANIFEST}" if folder.path.is_dir() else "is not a folder"
        raise folder.refusal(f"{fault}. Pass the checkpoint_dir of a fit or a sweep")
    while True:
        manifest = folder._look()
        if not (manifest and folder.snapshots):
            raise folder.refusal("holds no snapshot yet")
        if which not in folder.snapshots:
            raise folder.refusal(
                f"holds no {which!r} snapshot, only {' and '.join(map(repr, folder.snapshots))}"
            )
        try:
            return manifest["kind"], folder._read(folder.snapshots[which], folder.version)
        except CheckpointError:
            if folder._read_manifest() == manifest:
                raise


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
