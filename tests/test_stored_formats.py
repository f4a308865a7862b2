"""Each kind of event and each stored field is in a fixture, so that a later release is tested on it."""

import dataclasses
import json

import pytest

from resultbus.common.manifest import Manifest, StoredItem
from resultbus.trackers.delivery.feed import ClockReading, Cursor
from resultbus.trackers.journal.format import _EVENT_TYPES
from resultbus.trackers.mirror.layout import Blob, Head, Index, MirrorRecord, StoredCheckpoint, Writer
from resultbus.trackers.thinning import Thinning
from support import ROOT

FIXTURES = ROOT / "tests/fixtures"
ADVICE = "add a folder to tests/fixtures that has these, with the scripts there"


def files(pattern):
    return [json.loads(path.read_bytes()) for path in FIXTURES.rglob(pattern)]


def is_in_use(value):
    """Writers also store the fields that they have no use for."""
    return value is not False and value not in (None, "", [], {})


def without_a_value(kind, records):
    """The stored fields of `kind` that none of the `records` uses."""
    is_dataclass = dataclasses.is_dataclass(kind)
    names = {field.name for field in dataclasses.fields(kind) if field.compare} if is_dataclass else kind.model_fields
    return sorted(name for name in names if not any(is_in_use(record.get(name)) for record in records))


def test_each_event_is_in_a_fixture_with_each_of_its_fields():
    lines = [json.loads(line) for path in FIXTURES.rglob("journal.jsonl") for line in path.read_bytes().splitlines()]
    missing = {
        name: without_a_value(kind, [line for line in lines if line.get("event") == name])
        for name, kind in _EVENT_TYPES.items()
    }
    assert {name: fields for name, fields in missing.items() if fields} == {}, ADVICE


RECORDS = {
    Manifest: lambda: files("manifest.json"),
    StoredItem: lambda: [item for manifest in files("manifest.json") for item in manifest["items"].values()],
    Cursor: lambda: files("delivery/*.json"),
    ClockReading: lambda: [cursor.get("clock") or {} for cursor in files("delivery/*.json")],
    Thinning: lambda: [cursor.get("thinning") or {} for cursor in files("delivery/*.json")],
    MirrorRecord: lambda: files("mirror.json"),
    Head: lambda: files("head.json"),
    Writer: lambda: [head["writer"] or {} for head in files("head.json")],
    StoredCheckpoint: lambda: [each for head in files("head.json") for each in head["checkpoints"].values()],
    Blob: lambda: [blob for head in files("head.json") for blob in head["journal"]],
    Index: lambda: files("checkpoints/step-*.json"),
}


@pytest.mark.parametrize("kind", RECORDS, ids=lambda kind: kind.__name__)
def test_each_field_of_a_stored_file_is_in_a_fixture(kind):
    assert without_a_value(kind, RECORDS[kind]()) == [], ADVICE
