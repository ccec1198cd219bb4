"""A checkpoint folder: `gradx.json`, and the one Orbax snapshot that it points to.

Replacing `gradx.json` is what commits a snapshot, so a kill at any moment leaves the old one or the new.
"""

import json
import os
import re
import shutil
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gradx.core.extras import require
from gradx.training.identity import differences

VERSION = 1
_MANIFEST = "gradx.json"
_DRAFT = "gradx.json.tmp"
_SNAPSHOT = re.compile(r"snapshot-\d+(\.orbax-checkpoint-tmp.*)?")


class CheckpointError(ValueError):
    """A checkpoint folder cannot be used. It has been left as it was."""


class Folder:
    """One study's checkpoints. As a context manager, it keeps other runs out."""

    def __init__(self, path: Any, kind: str, study: dict[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"checkpoint_dir must be the path of a folder, but is {path!r}.")
        if "://" in os.fspath(path):
            raise ValueError(f"checkpoint_dir must be a local or mounted folder, but is {path!r}.")
        self.path = Path(path).expanduser().resolve()
        self._header: dict[str, Any] = {"format": "gradx", "version": VERSION, "kind": kind, "study": study}
        self._orbax = require("orbax.checkpoint", "checkpoint")
        self._number, self._lock, self._cost = 0, -1, 0.0
        self._opened = self._saved = time.monotonic()

    def __enter__(self) -> "Folder":
        if self.path.exists() and not self.path.is_dir():
            raise self._refusal("is a file, not a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if sys.platform != "win32":
            import fcntl

            self._lock = os.open(self.path, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.__exit__()
                raise self._refusal("is in use by another run") from None
            except OSError:
                pass  # Some network file systems have no locks.
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    def load(self) -> dict[str, np.ndarray] | None:
        """The saved arrays, or None if the study is new, in which case the folder is claimed for it."""
        manifest = self._read_manifest()
        if manifest is None or manifest["snapshot"] is None:
            self._commit(None)
            return None
        if manifest["kind"] != self._header["kind"]:
            raise self._refusal(
                f"holds a different study: a {manifest['kind']}, not a {self._header['kind']}"
            )
        if changed := differences(manifest["study"], self._header["study"]):
            raise self._refusal(f"holds a different study, which differs in {', '.join(changed)}")
        snapshot = manifest["snapshot"]
        self._number = snapshot["number"]
        return self._restore(snapshot)

    def seconds_left(self, every_seconds: float | None = None) -> float:
        """Until the next save. By default, saves take at most 5% of the time, and thin to one a minute."""
        now = time.monotonic()
        if every_seconds is None:
            every_seconds = max(1.0, 20 * self._cost, min(60.0, (now - self._opened) / 10))
        return self._saved + every_seconds - now

    def save(self, arrays: dict[str, np.ndarray]) -> None:
        began = time.monotonic()
        self._number += 1
        name = f"snapshot-{self._number}"
        self._remove_snapshots(lambda entry: entry.split(".")[0] == name)
        # Orbax takes no empty arrays, and gives some characters of a name a meaning.
        stored = {str(index): array for index, array in enumerate(arrays.values()) if array.size}
        with self._checkpointer() as checkpointer:
            checkpointer.save(self.path / name, stored)
        entries = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "crc32": _checksum(array)}
            for name, array in arrays.items()
        ]
        self._commit({"number": self._number, "arrays": entries})
        self._remove_snapshots(lambda entry: entry != name)
        self._saved = time.monotonic()
        self._cost = self._saved - began

    def _checkpointer(self) -> Any:
        orbax, me = self._orbax, jax.process_index()
        alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
        return orbax.Checkpointer(handler, multiprocessing_options=alone)

    def _remove_snapshots(self, chosen: Any) -> None:
        for entry in self.path.iterdir():
            if _SNAPSHOT.fullmatch(entry.name) and chosen(entry.name):
                shutil.rmtree(entry)

    def _commit(self, snapshot: dict[str, Any] | None) -> None:
        manifest = {**self._header, "snapshot": snapshot}
        with open(self.path / _DRAFT, "w", encoding="utf-8") as file:
            json.dump({**manifest, "crc32": _manifest_checksum(manifest)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        os.replace(self.path / _DRAFT, self.path / _MANIFEST)

    def _read_manifest(self) -> dict[str, Any] | None:
        if not (self.path / _MANIFEST).exists():
            names = sorted(entry.name for entry in self.path.iterdir())
            if others := [name for name in names if name != _DRAFT and not name.startswith(".")]:
                raise self._refusal(
                    f"holds {others[0]!r} but no {_MANIFEST}, so it is damaged or not gradx's"
                )
            return None
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
            version, checksum = manifest["version"], manifest.pop("crc32", None)
        except (ValueError, KeyError, TypeError) as error:
            raise self._refusal(f"is damaged: {_MANIFEST} cannot be read ({error!r})") from None
        if version != VERSION:
            raise self._refusal(f"has format version {version}, but this gradx reads version {VERSION}")
        if checksum != _manifest_checksum(manifest):
            raise self._refusal(f"is damaged: {_MANIFEST} does not match its checksum")
        return manifest

    def _restore(self, snapshot: dict[str, Any]) -> dict[str, np.ndarray]:
        name = f"snapshot-{snapshot['number']}"
        entries = {str(index): entry for index, entry in enumerate(snapshot["arrays"])}
        stored = [index for index, entry in entries.items() if 0 not in entry["shape"]]
        as_numpy = {index: self._orbax.RestoreArgs(restore_type=np.ndarray) for index in stored}
        try:
            with self._checkpointer() as checkpointer:
                restored = checkpointer.restore(self.path / name, restore_args=as_numpy)
            restored = {index: np.asarray(restored[index]) for index in stored}
        except Exception as error:  # Orbax and TensorStore raise many types.
            raise self._refusal(f"is damaged: {name} cannot be read ({type(error).__name__})") from error
        arrays = {}
        for index, entry in entries.items():
            array = restored[index] if index in restored else np.zeros(entry["shape"], entry["dtype"])
            if _checksum(array) != entry["crc32"]:
                raise self._refusal(f"is damaged: {entry['name']!r} in {name} does not match its checksum")
            arrays[entry["name"]] = array
        return arrays

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"checkpoint_dir {str(self.path)!r} {reason}. It has been left untouched. "
            "To start afresh, pass another folder."
        )


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ravel(array).view(np.uint8).data)


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
