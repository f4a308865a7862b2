import types
from datetime import timedelta

import pytest

from resultbus.common import durations
from resultbus.common.durations import format_duration, to_seconds
from resultbus.common.secrets import redact
from resultbus.trackers import ConfigError


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (90, 90),
        ("10m", 600),
        ("10 min", 600),
        ("3h45m", 13500),
        ("1d 1.5H", 91800),
        ("0.5s", 0.5),
        ("48:00:01", 172801),
        ("1-02:00:00", 93600),
        ("1:12:00:00", 129600),
        (timedelta(minutes=1), 60),
        ({"hours": 2}, 7200),
    ],
)
def test_durations(duration, seconds):
    assert to_seconds(duration) == seconds


@pytest.mark.parametrize("duration", ["12:30", "10", "", "5ms", "1:99:00", "m", True, None, {"hour": 1}, 0, -1, "0s"])
def test_what_is_no_duration_or_an_ambiguous_one_is_refused(duration):
    with pytest.raises(ConfigError, match="duration"):
        to_seconds(duration)


def test_durations_for_people():
    assert [format_duration(seconds) for seconds in (4.24, 59.99, 185, 94200)] == ["4.2s", "1m00s", "3m05s", "26h10m"]


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("https://ann:pw@host/x", "https://ann:***@host/x"),
        ("see postgresql+psycopg2://ann:p@/#s@db:5432/m now", "see postgresql+psycopg2://ann:***@db:5432/m now"),
        ("postgresql://u:2024#pw@host/db", "postgresql://u:***@host/db"),
        ("https:/ann:pw@host/x", "https:/ann:***@host/x"),
        ("redis://:1234@host", "redis://:***@host"),
        ("https://ann@corp.example:pw@host", "https://ann@corp.example:***@host"),
        ("https://ghp_token@host/repo", "https://***@host/repo"),
        ("https://host/?a=1&access_token=abc&b=2", "https://host/?a=1&access_token=***&b=2"),
        ("url: /x?X-Amz-Signature=abc", "url: /x?X-Amz-Signature=***"),
        ("mssql://host/db?driver=x;PWD=abc", "mssql://host/db?driver=x;PWD=***"),
    ],
)
def test_secrets_in_uris_are_redacted(text, redacted):
    assert redact(text) == redact(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "http://host:5000/a@b",
        "ssh://git@host/x",
        "abfss://box@account/x",
        "sqlite:///C:/a@b/m.db",
        "hits@10",
        "flip=1;key=image;max_token=512",
        "docker://ubuntu:22.04@sha256:abc",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


def test_waits_that_share_a_timeout_get_what_is_left_of_it(monkeypatch):
    readings = iter([100, 104, 111, 0])
    monkeypatch.setattr(durations, "time", types.SimpleNamespace(monotonic=readings.__next__))
    time_left = durations.countdown(10)
    assert (time_left(), time_left(), durations.countdown(None)()) == (6, 0, None)
