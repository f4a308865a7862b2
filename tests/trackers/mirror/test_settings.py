"""The key `mirror`. Nothing here talks to a store."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import jsonschema
import pytest

from resultbus.policies import replay
from resultbus.trackers import ConfigError, MissingExtraError
from resultbus.training import MirrorConfig, RunConfig, start
from resultbus.training.config.layers import Layers
from resultbus.training.config.schema import json_schema
from support import LOSS, train
from support.buckets import NOWHERE, aim_at
from support.cli import resultbus
from support.logs import write


def resolved(config, overrides=None, **environment):
    return Layers(config, environment, overrides).resolve(params_are_checked=False).mirror


@pytest.mark.parametrize("url", ["s3://bucket/runs/a", "gs://bucket/<name>", "az://container/größer 1/run"])
def test_a_url_alone_will_do(url):
    for given, lease in ((url, 60), (f"{url}/", 60), ({"url": url, "lease": "2m"}, 120), (MirrorConfig(url=url), 60)):
        assert dict(resolved({"mirror": given})) == {"url": url, "lease": lease}
    for given in (url, {"url": url, "lease": "2m"}, None, False):
        jsonschema.validate({"mirror": given}, json_schema())


def test_layers_change_it_and_turn_it_off():
    config = RunConfig(mirror="s3://bucket/a")
    assert resolved({"mirror": "s3://bucket/a"}, ["mirror.lease=5"]) == MirrorConfig(url="s3://bucket/a", lease=5)
    assert resolved(config, RESULTBUS_MIRROR="s3://bucket/b").url == "s3://bucket/b"
    assert resolved(config, ["mirror=false"]) is resolved(config, {"mirror": None}) is resolved({}) is None


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("/mnt/backup", "mirror: expected a URL that begins with one of s3://, gs://, az://"),
        ("https://host/bucket/run", "expected a URL that begins"),
        (True, "expected a URL"),
        ("s3://bucket", "is a whole bucket"),
        ("s3:///run", "names no valid bucket"),
        ("s3://bucket/a//b", "has an empty part"),
        ("s3://bucket/a/../b", "a part of dots"),
        ("s3://bucket/a\nb", "a control character"),
        ("s3://bucket/<nmae>", "unknown placeholder <nmae>; there is <name>"),
        ("s3://bucket/run_<autoindex>", "put it in `dir`, and <name> here"),
        ("s3://bucket/run/checkpoints/step-00000001", "names a checkpoint; the run's copy is s3://bucket/run"),
        ("s3://id:hush/hush@bucket/run", "takes no credentials"),
        ("az://container/run?sv=1&sig=hush", "takes no credentials"),
        ({"lease": 5}, "mirror.url: missing"),
        ({"url": "s3://bucket/a", "leese": 5}, "did you mean 'lease'"),
        ({"url": "s3://bucket/a", "lease": 0}, "mirror.lease: "),
    ],
)
def test_a_bad_mirror_is_refused_before_anything_is_written(given, problem):
    with pytest.raises(ConfigError) as raised:
        start({"dir": "run", "mirror": given})
    assert problem in str(raised.value)
    assert "hush" not in str(raised.value)
    assert not Path("run").exists()


def test_exported_keys_that_expire_are_refused_before_anything_is_written():
    with patch.dict(os.environ):
        aim_at(NOWHERE)
        os.environ["AWS_CREDENTIAL_EXPIRATION"] = "2030-01-01T12:00:00+00:00"
        with pytest.raises(ConfigError, match=r"mirror: the keys in the variables expire at 2030.*AWS_PROFILE"):
            start({"dir": "run", "mirror": "s3://bucket/run"})
    assert not Path("run").exists()


def test_a_url_in_dir_points_to_the_mirror():
    with pytest.raises(ConfigError, match=r"dir: expected a local path.*`mirror`"):
        start({"dir": "s3://bucket/run"})


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(MissingExtraError, match=r"resultbus\[cloud\]"):
        start({"dir": "run", "mirror": "s3://bucket/run"})
    assert not Path("run").exists()
    assert "resultbus[cloud]" in resultbus("check", write("run.yaml", "mirror: s3://bucket/run"), status=2).err


def test_check_and_replay_take_the_key_and_ask_no_store():
    text = "mirror: s3://bucket/<name>\nfrom_checkpoint: s3://bucket/a/checkpoints/step-00000001"
    outcome = resultbus("check", write("run.yaml", text))
    assert ("url: s3://bucket/<name>" in outcome.out, outcome.err) == (True, "")
    assert replay(train([2, 1])[0].dir, monitor=LOSS, mirror="s3://bucket/a").best == (2, 1)
