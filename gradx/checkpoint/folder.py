"""A checkpoint folder: `gradx.json`, the snapshots that it points to, and a history that only grows.

Replacing `gradx.json` is what commits a save. That happens once the snapshot and the history's new record are on the
disk and have been read back, and older files go only after that. So a kill or a power cut at any moment leaves one
whole checkpoint.
"""

import contextlib
import io
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradx.checkpoint import files, identity, migrations, tables, trees

VERSION = 4
_MANIFEST, _DRAFT = "gradx.json", "gradx.json.tmp"
_NUMBERED = re.compile(r"(?:snapshot|history)-(\d+)(?:\.npz|\.log|\.orbax-checkpoint-tmp.*)?")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]")  # `Path` leaves one slash of the two.
_MADE_BY_THE_SYSTEM = {"lost+found", "System Volume Information", "$RECYCLE.BIN", "desktop.ini", "Thumbs.db"}
_LENGTH_BYTES = 8


class CheckpointError(ValueError):
    """A checkpoint folder cannot be used. It has been left as it was."""


class Snapshot(NamedTuple):
    """A saved tree, and the records that the history held when it was saved."""

    tree: dict[str, Any]
    records: list[Any]


class Folder:
    """One study's checkpoints. As a context manager, it keeps other runs out.

    Attributes:
        kind: "fit", "sweep" or "tune". It is None for a reader, until that has looked.
        study: The description of the study, which each save writes. It is empty in a new folder.
        snapshots: The entry in `gradx.json` of the "last" snapshot, and of any others that are kept.
        overruled: What differed at each time that a call was resumed anyway.
        private: Whether only their owner may read new files.
    """

    def __init__(self, path: Any, kind: str | None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"checkpoint_dir must be the path of a folder, but is {path!r}.")
        if _URL.match(os.fspath(path)):
            raise CheckpointError(
                f"checkpoint_dir must be a local or mounted folder, but is {path!r}. Mount the bucket, or copy it."
            )
        self.path, self.kind, self._is_reader = Path(path).expanduser().resolve(), kind, kind is None
        self.study: dict[str, Any] = {}
        self.snapshots: dict[str, dict[str, Any]] = {}
        self.overruled: list[dict[str, Any]] = []
        self.private = False
        self._history: dict[str, int] | None = None
        self._number = 0
        self._held, self._cost = contextlib.ExitStack(), 0.0
        self._opened = self._saved = time.monotonic()

    def __enter__(self) -> "Folder":
        if self.path.exists() and not self.path.is_dir():
            raise self.refusal("is a file, not a folder")
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in new:
            files.sync_names(folder.parent)
        self._read_manifest()  # So that not even a lock is left in a folder that is refused.
        with contextlib.ExitStack() as stack:
            if self.is_writable:
                try:
                    stack.enter_context(files.lock(self.path))
                except files.InUse as error:
                    raise self.refusal(str(error)) from None
            self._look()
            self._held = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    @property
    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    @property
    def has_history(self) -> bool:
        """Whether there are records that `append` would add to."""
        return self._history is not None

    def refusal(self, reason: str, remedy: str = "To start afresh, pass another folder.") -> CheckpointError:
        if self._is_reader:
            return CheckpointError(f"{str(self.path)!r} {reason}.")
        return CheckpointError(
            f"checkpoint_dir {str(self.path)!r} {reason}. It has been left untouched. {remedy}"
        )

    @staticmethod
    def compare(saved: dict[str, Any], study: dict[str, Any], *trial: Any) -> identity.Comparison:
        """How a call differs from a `saved` part of a folder's study. Old formats also need a problem and weights."""
        return migrations.compare(saved, study, *trial)

    def complete(self, saved: tables.Tables, packed: tables.Tables, *call: Any) -> None:
        """Adds to a sweep's tables and rows what an old format left to the `call` that wrote it."""
        migrations.complete(self.study, saved, packed, *call)

    def require_same(self, differences: list[str], resume_anyway: bool) -> None:
        """Refuses a study that differs from the saved one, or notes for the next save that the user overruled that."""
        if differences and not resume_anyway:
            raise self.refusal(
                f"holds a different study, which differs in {', '.join(differences)}",
                "To start afresh, pass another folder. To continue from its work under this call, pass "
                "resume_anyway=True.",
            )
        if differences:
            self.overruled.append({"step": self.snapshots["last"].get("step"), "differences": differences})

    def misfit(self, differences: list[str]) -> CheckpointError:
        """The refusal of a study that cannot continue from the saved arrays at all."""
        return self.refusal(
            f"holds a different study, which differs in {', '.join(differences)}",
            "Its arrays do not fit this call, even with resume_anyway=True. To start afresh, pass another folder.",
        )

    def claim(self, study: dict[str, Any]) -> None:
        """Describes the study that later saves belong to. A new folder is marked as gradx's own at once."""
        self.study = study
        if not self.snapshots and not (self.path / _MANIFEST).exists():
            self._commit({})

    def read(self, which: str = "last", examples: Any = None) -> Snapshot:
        """One of `snapshots`. Its nodes take their classes from `examples`."""
        try:
            return self._read(self.snapshots[which], examples)
        except _Damage as damage:
            reason = f"is damaged: {damage}"
            for other in ("previous", "best", "last"):
                if other in self.snapshots and self._is_whole(other):
                    reason += f". Its {other} snapshot is whole: gradx.load(folder, which={other!r}) opens it"
                    remedy = "To carry on, pass that run's params and state to fit, with another folder."
                    raise self.refusal(reason, remedy) from damage
            raise self.refusal(reason) from damage

    def seconds_left(self, every_seconds: float | None = None) -> float:
        """Until the next save. By default, saves take at most 5% of the time, and thin to one a minute."""
        now = time.monotonic()
        if every_seconds is None:
            every_seconds = max(1.0, 20 * self._cost, min(60.0, (now - self._opened) / 10))
        return self._saved + every_seconds - now

    @contextlib.contextmanager
    def saving(self) -> Iterator[dict[str, dict[str, Any]]]:
        """Gives `snapshots` to change. If the block ends well they are committed, and all others are removed."""
        began, snapshots = time.monotonic(), dict(self.snapshots)
        yield snapshots
        files.sync_names(self.path)
        self._commit(snapshots)
        self.snapshots = snapshots
        wanted = {one["number"] for one in snapshots.values()}
        wanted |= {one["history"]["number"] for one in snapshots.values() if "history" in one}
        for entry in self.path.iterdir():
            if (match := _NUMBERED.fullmatch(entry.name)) and int(match[1]) not in wanted:
                # On Windows a reader holds it. The next save tries again.
                with contextlib.suppress(PermissionError):
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        self._saved = time.monotonic()
        self._cost = self._saved - began

    def restart_history(self) -> None:
        """The next record begins a new file. Older snapshots keep theirs."""
        self._history = None

    def append(self, record: Any) -> None:
        """Adds a tree to the history of the snapshots that are written from now on."""
        history = self._history or {"number": self._next_number(), "bytes": 0, "crc32": 0}
        buffer, file = io.BytesIO(), self._history_file(history)
        trees.write(buffer, trees.encode(record))
        data = buffer.getbuffer().nbytes.to_bytes(_LENGTH_BYTES, "little") + buffer.getvalue()
        with files.writing(file, self.private, history["bytes"]) as stream:
            stream.write(data)
        with open(file, "rb") as stream:
            stream.seek(history["bytes"])
            if stream.read() != data:
                raise self.refusal(f"is on a faulty disk: {file.name} cannot be read back")
        self._history = {
            "number": history["number"],
            "bytes": history["bytes"] + len(data),
            "crc32": zlib.crc32(data, history["crc32"]),
        }

    def write(self, tree: dict[str, Any], **notes: Any) -> dict[str, Any]:
        """Writes a snapshot's file, after at least one `append`, and returns its entry."""
        encoded = trees.encode(tree)
        entry = {
            "number": self._next_number(),
            "crc32": _checksum(encoded),
            "history": self._history,
            **notes,
        }
        file = self._snapshot_file(entry)
        with files.writing(file, self.private) as stream:
            trees.write(stream, encoded)
        del encoded
        try:
            self._read_encoded(entry)
        except _Damage as damage:
            raise self.refusal(f"is on a faulty disk: {damage}") from damage
        return entry

    def _next_number(self) -> int:
        self._number += 1  # Even if Ctrl-C comes next, this number is not used again.
        return self._number

    def _snapshot_file(self, entry: dict[str, Any]) -> Path:
        return self.path / f"snapshot-{entry['number']}.npz"

    def _history_file(self, history: dict[str, int]) -> Path:
        return self.path / f"history-{history['number']}.log"

    def _commit(self, snapshots: dict[str, dict[str, Any]]) -> None:
        manifest = {
            "format": "gradx",
            "version": VERSION,
            "kind": self.kind,
            "study": self.study,
            "overruled": self.overruled,
            "snapshot": snapshots.get("last"),
            "kept": {name: one for name, one in snapshots.items() if name != "last"},
        }
        with files.writing(self.path / _DRAFT, self.private) as stream:
            stream.write(json.dumps(manifest | {"crc32": _manifest_checksum(manifest)}).encode())
        try:
            files.patiently(lambda: os.replace(self.path / _DRAFT, self.path / _MANIFEST))
        except PermissionError as error:
            error.add_note(f"Close any program that keeps {_MANIFEST} open. The same call then resumes.")
            raise
        files.sync_names(self.path)

    def _look(self) -> dict[str, Any] | None:
        if (manifest := self._read_manifest()) and manifest["snapshot"]:
            self.kind, self.study, self.overruled = (
                manifest[name] for name in ("kind", "study", "overruled")
            )
            self.snapshots = {"last": manifest["snapshot"], **manifest["kept"]}
            self._history = manifest["snapshot"].get("history")
            self._number = max(one["number"] for one in self.snapshots.values())
        return manifest

    def _read_manifest(self) -> dict[str, Any] | None:
        if not (self.path / _MANIFEST).exists():
            names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith(".")}
            if others := sorted(names - _MADE_BY_THE_SYSTEM - {_DRAFT}):
                raise self.refusal(f"holds {others[0]!r} but no {_MANIFEST}, so it is damaged or not gradx's")
            return None
        try:
            manifest = json.loads(files.patiently((self.path / _MANIFEST).read_bytes))
            version, checksum = manifest["version"], manifest.pop("crc32", None)
        except (ValueError, KeyError, TypeError) as error:
            raise self.refusal(f"is damaged: {_MANIFEST} cannot be read ({error!r})") from None
        if version != VERSION and version not in migrations.VERSIONS:
            raise self.refusal(
                f"has format version {version}, but this gradx reads versions {[*migrations.VERSIONS, VERSION]}"
            )
        if checksum != _manifest_checksum(manifest):
            raise self.refusal(f"is damaged: {_MANIFEST} does not match its checksum")
        if manifest["snapshot"] and self.kind not in (None, manifest["kind"]):
            raise self.refusal(f"holds a different study: a {manifest['kind']}, not a {self.kind}")
        return manifest if version == VERSION else migrations.manifest(manifest)

    def _is_whole(self, which: str) -> bool:
        try:
            self._read(self.snapshots[which], None)
        except _Damage:
            return False
        return True

    def _read(self, entry: dict[str, Any], examples: Any) -> Snapshot:
        if "history" not in entry:
            with _reading(f"snapshot-{entry['number']}"):
                arrays = migrations.read_arrays(self.path, entry)
            return Snapshot(*migrations.snapshot(self.kind, self.study, arrays, examples))
        return Snapshot(
            trees.decode(self._read_encoded(entry), examples),
            [trees.decode(record, examples) for record in self._read_records(entry["history"])],
        )

    def _read_encoded(self, entry: dict[str, Any]) -> trees.Encoded:
        file = self._snapshot_file(entry)
        with _reading(file.name), open(file, "rb") as stream:
            encoded = trees.read(stream)
        if _checksum(encoded) != entry["crc32"]:
            raise _Damage(f"{file.name} does not match its checksum")
        return encoded

    def _read_records(self, history: dict[str, int]) -> Iterator[trees.Encoded]:
        file = self._history_file(history)
        with _reading(file.name), open(file, "rb") as stream:
            data = stream.read(history["bytes"])
        if zlib.crc32(data) != history["crc32"]:
            raise _Damage(f"{file.name} does not match its checksum")
        records = io.BytesIO(data)
        while length := int.from_bytes(records.read(_LENGTH_BYTES), "little"):
            yield trees.read(io.BytesIO(records.read(length)))


def read_snapshot(path: Any, which: str, examples: Any) -> tuple[str | None, Snapshot]:
    """The kind of a folder and one of its snapshots. It takes no lock, so a run may save meanwhile."""
    folder = Folder(path, None)
    if not (folder.path / _MANIFEST).is_file():
        fault = f"has no {_MANIFEST}" if folder.path.is_dir() else "is not a folder"
        raise folder.refusal(f"{fault}. Pass the checkpoint_dir of a fit or a sweep")
    while True:
        manifest = folder._look()
        if not folder.snapshots:
            raise folder.refusal("holds no snapshot yet")
        if which not in folder.snapshots:
            raise folder.refusal(
                f"holds no {which!r} snapshot, only {' and '.join(map(repr, folder.snapshots))}"
            )
        try:
            return folder.kind, folder.read(which, examples)
        except CheckpointError:
            if folder._read_manifest() == manifest:
                raise


class _Damage(Exception):
    """A file is not as it was written."""


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Zip files and TensorStore raise many types.
        raise _Damage(f"{name} cannot be read ({type(error).__name__})") from error


def _checksum(encoded: trees.Encoded) -> int:
    return files.checksum(trees.as_bytes(encoded.outline), *encoded.arrays)


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
