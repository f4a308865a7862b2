"""What a run's copy in a bucket consists of, and the file in the run folder that says where it is.

docs/formats.md describes both.

One object, the head, names all the others and is the only one that is ever replaced. So writing it is the commit.
"""

import json
import os
import re
import socket
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, ValidationError

from ...common.checksums import checksum_of_bytes
from ...common.files import replace_durably
from ...common.manifest import RelativePath
from ...common.settings.checks import first_problem
from .client import CHECKPOINT_PATH, Bucket, MirrorError, Version

RECORD_NAME = "mirror.json"
HEAD_KEY = "head.json"
JOBS = "jobs"
FORMAT = "resultbus-mirror"
VERSION = 1
SMALL_FILE = re.compile(r"config(\.[0-9]+)?\.yaml|delivery/[\w-]+\.json")
"""The files of a run folder that are copied whole whenever they change."""

_OWN_KEY = re.compile(rf"{JOBS}/(?P<job>[0-9]{{6,}})/(?P<kind>journal|files|checkpoints|probes)/.+", re.DOTALL)
_CheckpointPath = Annotated[str, Field(pattern=f"^{CHECKPOINT_PATH}$")]


class LostObjectError(MirrorError):
    """An object that a head names is missing, or has other bytes. A later head may have no need of it."""


class _Stored(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class Blob(_Stored):
    """An object that never changes."""

    key: Annotated[str, Field(pattern=f"^{JOBS}/[0-9]+/.")]
    bytes: NonNegativeInt
    checksum: str


class Index(_Stored):
    """The files and the folders of one checkpoint's items, by their names as a manifest gives them."""

    files: dict[RelativePath, Blob]
    folders: list[RelativePath]


class StoredCheckpoint(_Stored):
    """A checkpoint in the bucket. `position` is its manifest's `journal_position`, which slimming does not change."""

    step: NonNegativeInt
    position: NonNegativeInt
    manifest: Blob
    index: Blob


class Writer(_Stored):
    """The job that writes to the bucket, and promises to replace the head several times in `lease` seconds."""

    host: str
    id: str
    lease: Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Head(_Stored):
    """All that the bucket holds of the run. `writer` is None once the latest job has ended in good order."""

    format: str = FORMAT
    version: int = VERSION
    run_id: str
    job: NonNegativeInt = 0
    nonce: str = ""
    writer: Writer | None = None
    journal: list[Blob] = []
    """Its pieces, in order."""
    media_until: NonNegativeInt = 0
    """The position in the journal up to which the files of logged media are in the bucket."""
    files: dict[str, Blob] = {}
    checkpoints: dict[_CheckpointPath, StoredCheckpoint] = {}
    best: str | None = None

    @property
    def journal_bytes(self) -> int:
        return sum(piece.bytes for piece in self.journal)

    @property
    def newest_step(self) -> int | None:
        """The step of the checkpoint that was saved last."""
        return max(((stored.position, stored.step) for stored in self.checkpoints.values()), default=(0, None))[1]

    @property
    def keys_of_journal_and_files(self) -> set[str]:
        return {blob.key for blob in [*self.journal, *self.files.values()]}

    def key_for(self, kind: str, name: str) -> str:
        """Where this head's job puts an object. No other job writes there."""
        return f"{JOBS}/{self.job:06}/{kind}/{name}"


class Found(NamedTuple):
    """A head as it was read, with the version that a conditional write has to name."""

    head: Head
    version: Version


def read_head(bucket: Bucket) -> Found | None:
    """None only if the store says that there is none. Raises `MirrorError`."""
    found = bucket.read(HEAD_KEY)
    if found is None:
        return None
    content, version_in_store = found
    where = f"{bucket.url}/{HEAD_KEY}"
    try:
        fields = json.loads(content)
        if fields["format"] != FORMAT:
            raise KeyError(FORMAT)
        version = int(fields["version"])
        if version > VERSION:
            raise MirrorError(f"{where} has mirror format {version}; this resultbus reads up to {VERSION}. Upgrade it.")
        return Found(Head.model_validate(fields), version_in_store)
    except ValidationError as error:
        raise MirrorError(f"{where} is damaged: {first_problem(error)}") from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise MirrorError(f"{where} is damaged, or is not that of a resultbus run") from None


def read_blobs(bucket: Bucket, blobs: Sequence[Blob]) -> list[bytes | None]:
    """The content of each, or None if it is lost."""
    found = bucket.read_all([blob.key for blob in blobs], max((blob.bytes for blob in blobs), default=0))
    pairs = zip(blobs, found, strict=True)
    return [data if data is not None and checksum_of_bytes(data) == blob.checksum else None for blob, data in pairs]


def read_blob(bucket: Bucket, blob: Blob) -> bytes:
    """Raises :class:`LostObjectError`."""
    (data,) = read_blobs(bucket, [blob])
    if data is None:
        raise lost(bucket, blob)
    return data


def read_indexes(bucket: Bucket, checkpoints: Sequence[StoredCheckpoint]) -> list[Index | None]:
    """The index of each, or None if it is lost or unusable."""

    def parsed(data: bytes | None) -> Index | None:
        try:
            return Index.model_validate_json(data or b"")
        except ValidationError:
            return None

    return list(map(parsed, read_blobs(bucket, [stored.index for stored in checkpoints])))


def lost(bucket: Bucket, blob: Blob) -> LostObjectError:
    """The error for an object that is not what the head says."""
    return LostObjectError(f"{bucket.url}/{blob.key} is missing, or no longer has the checksum that was saved")


def job_and_kind(key: str) -> tuple[int, str] | None:
    """What :meth:`Head.key_for` has made `key` of, or None if it is none of ours."""
    match = _OWN_KEY.fullmatch(key)
    return (int(match["job"]), match["kind"]) if match else None


class MirrorRecord(BaseModel):
    """The mirror of the latest job that had one. `token` is random, and tells this folder from any other."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    version: Literal[1] = 1
    url: str
    lease: PositiveFloat
    token: str

    @classmethod
    def read(cls, folder: Path) -> "MirrorRecord | None":
        """None if the run has no mirror. Raises `MirrorError`."""
        try:
            return cls.model_validate_json((folder / RECORD_NAME).read_bytes().decode("utf-8-sig", "replace"))
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise MirrorError(f"this version cannot read {folder / RECORD_NAME}: {first_problem(error)}") from None

    @classmethod
    def for_job(cls, folder: Path, url: str, lease: float) -> "MirrorRecord":
        """The record for a job that begins in `folder`. It keeps the token that is there."""
        try:
            earlier = cls.read(folder)
        except MirrorError:  # That costs no more than the wait for the lease.
            earlier = None
        return cls(url=url, lease=lease, token=earlier.token if earlier else uuid.uuid4().hex)

    def write(self, folder: Path) -> None:
        replace_durably(folder / RECORD_NAME, self.model_dump_json(indent=2).encode())

    def writer(self, folder: Path) -> Writer:
        """Its id is the same for the jobs in this very folder, and not for those in a copy of it or of its disk."""
        host = socket.gethostname()
        own_id = checksum_of_bytes(os.fsencode(f"{host} {folder.stat().st_ino} {self.token}"))
        return Writer(host=host, id=own_id, lease=self.lease)
