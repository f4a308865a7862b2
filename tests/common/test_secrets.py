"""The rule for secrets, in both directions. All secrets here are dummies."""

import json
import sys
import warnings
from collections import namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resultbus.common import secrets
from resultbus.common.errors import ConfigError, JournalError, ResultbusWarning, report, warn
from resultbus.common.secrets import redact, redact_command, redact_message, without_secrets
from resultbus.trackers import InvalidValueError, MemoryTracker, RunStopped

RANDOM = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7"
HASH = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"
Login = namedtuple("Login", "user password")


@pytest.fixture(autouse=True)
def nothing_is_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", secrets._KnownSecrets())


def logged(params):
    with MemoryTracker() as tracker:
        tracker.log_params(params)
    return tracker.params


@pytest.mark.parametrize(
    "name",
    [
        "token",
        "hf_token",
        "hub_token",
        "use_auth_token",
        "HF_TOKEN",
        "accessToken",
        "api_key",
        "apikey",
        "OPENAI_API_KEY",
        "wandb.key",
        "wandb/apiKey",
        "password",
        "dbPassword",
        "db-pass",
        "PGPASSWORD",
        "mysql_pwd",
        "db_pw",
        "credentials/pw",
        "passphrase",
        "client_secret",
        "aws_secret_access_key",
        "aws_access_key_id",
        "credentials",
        "auth",
        "headers/Authorization",
        "slack_webhook",
        "webhook_url",
        "api_keys",
        "secrets/openai",
        "trackers/1/urls",
        "args/token",
    ],
)
def test_any_value_is_a_secret_under_such_a_name(name):
    assert logged({name: "abc", "lr": 0.1}) == {name: "***", "lr": 0.1}


@pytest.mark.parametrize(
    ("params", "stored"),
    [
        ({"db": {"user": "ann", "password": 123456}}, {"db/user": "ann", "db/password": "***"}),
        ({"stores": [{"host": "a", "password": "b"}]}, {"stores": ({"host": "a", "password": "***"},)}),
        ({"api_keys": ["a", "b"]}, {"api_keys": ("***", "***")}),
        ({"cluster_token": RANDOM, "vendor_key": HASH}, {"cluster_token": "***", "vendor_key": "***"}),
        ({"note": "with my-pass-word", "password": "my-pass-word"}, {"note": "with ***", "password": "***"}),
        ({"dsn": "host=db password=abc dbname=x"}, {"dsn": "host=db password=*** dbname=x"}),
        ({"extra": "--lr 1 --hf-token abc"}, {"extra": "--lr 1 --hf-token ***"}),
        ({"options": '{"api_key": "a b", "n": 1}'}, {"options": '{"api_key": "***", "n": 1}'}),
        ({"client": "Client(api_key='abc', n=1)"}, {"client": "Client(api_key='***', n=1)"}),
        ({"db": Login("ann", "abc")}, {"db": ("ann", "***")}),
        ({"argv": ["a.py", "--password", "abc", "data"]}, {"argv": ("a.py", "--password", "***", "data")}),
        ({"headers": [("Authorization", f"Token {RANDOM}")]}, {"headers": (("Authorization", "***"),)}),
        ({"tokens": {"hub": RANDOM}, "DEVOPS_PAT": HASH}, {"tokens/hub": "***", "DEVOPS_PAT": "***"}),
        ({"env": f"A=1,HF_TOKEN={RANDOM}", "note": f"a {RANDOM}"}, {"env": "A=1,HF_TOKEN=***", "note": "a ***"}),
        ({"code": "f(token=args.token)", "note": "args.token"}, {"code": "f(token=***)", "note": "args.token"}),
    ],
)
def test_secrets_are_found_inside_params(params, stored):
    assert logged(params) == stored
    assert without_secrets(stored) == stored


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (f"hf_{RANDOM}, sk-{RANDOM}, sk-proj-a_{RANDOM}-b, ghp_{RANDOM}.", "***, ***, ***, ***."),
        (json.dumps(f"first\nhf_{RANDOM}"), '"first\\n***"'),
        (f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}", "***"),
        (f"Authorization: Bearer {RANDOM}", "Authorization: Bearer ***"),
        (f"with url: /services/T00/B00/{RANDOM} (Caused by", "with url: /services/*** (Caused by"),
        (f"https://discord.com/api/webhooks/12/{RANDOM}", "https://discord.com/api/webhooks/***"),
        (f"/bot12:{RANDOM}/sendMessage", "/bot***/sendMessage"),
        ("['slack://T00/B00/abc', 'x']", "['slack://***', 'x']"),
        (f"-----BEGIN PRIVATE KEY-----\n{RANDOM * 2}\nab==\n-----END", "-----BEGIN PRIVATE KEY-----***-----END"),
        ('{"db":"pg://u:pw@db","by":"a@b.org"}', '{"db":"pg://u:***@db","by":"a@b.org"}'),
        ("pg://u:pw@db.org,pg://v:p@w@db.org,a@b.org", "pg://u:***@db.org,pg://v:***@db.org,a@b.org"),
        ("git+https://u:pw@host.org/repo@v1", "git+https://u:***@host.org/repo@v1"),
        ("pg://u:it's,(x):@db.org/x", "pg://u:***@db.org/x"),
        ("s3://id:a/b//c@bucket", "s3://id:***@bucket"),
        ("(https://a.org/?sort_key=x&sig=abc), so", "(https://a.org/?sort_key=x&sig=***), so"),
        ("jdbc:sqlserver://db;user=u;password=abc", "jdbc:sqlserver://db;user=u;password=***"),
    ],
)
def test_a_known_form_is_masked_in_any_text_and_nothing_around_it(text, redacted):
    assert redact(text) == redact(redacted) == redacted


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--db-pass", "a b", "data"], ["--db-pass", "***", "data"]),
        (["--api-keys", "a", "b", "--n", "c"], ["--api-keys", "***", "***", "--n", "c"]),
        (["-H", "Authorization: Basic abc"], ["-H", "Authorization: ***"]),
        (["db={user: ann, password: abc}"], ["db={user: ann, password: ***}"]),
        (["trackers.1.urls=any://abc"], ["trackers.1.urls=***"]),
        (["trackers=[{type: notify, urls: [any://abc]}]"], ["trackers=[{type: notify, urls: ***"]),
        (["--pad-token", "[PAD]", "--sort-key=len", "--key", "image", "--use-auth-token", "true"], None),
        (["--use-auth-token", "-v", "--data", "a.csv"], None),
        (["--prompt", "The password: what is it?"], None),
    ],
)
def test_a_command(words, shown):
    assert redact_command(words) == redact_command(shown or words) == (shown or words)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Command '['x', '--password', 'abc']' failed", "Command '['x', '--password', '***']' failed"),
        ("got {'api_key': 'abc', 'key': 'image'}", "got {'api_key': '***', 'key': 'image'}"),
        ("Invalid token: expected a name. KeyError: 'password'", None),
        ("Pass token=True, or set pad_token='[PAD]'", None),
    ],
)
def test_names_count_in_a_message(text, shown):
    assert redact_message(text) == (shown or text)


def test_what_a_variable_or_an_option_holds_is_masked_from_the_moment_that_it_is_set(monkeypatch):
    text = "a p@ss/word-1, p%40ss%2Fword-1, on-the-line or 0.123456789 of 12345678"
    assert redact(text) == text
    monkeypatch.setattr(sys, "orig_argv", ["python", "a.py", "--db-password=on-the-line"])
    monkeypatch.setenv("RESULTBUS_PARAMS__TOKEN", "p@ss/word-1")
    monkeypatch.setenv("PIN_PASSWORD", "12345678")
    assert redact(text) == "a ***, ***, *** or 0.123456789 of ***"


def test_a_token_inside_an_option_is_masked_in_other_texts(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "a.py", "--extra", json.dumps({"token": RANDOM})])
    assert redact(f"refused {RANDOM}") == "refused ***"


def test_variables_that_hold_plain_words_and_paths_destroy_nothing(monkeypatch):
    variables = {"DB_PASSWORD": "postgres", "GOOGLE_APPLICATION_CREDENTIALS": "/etc/sa.json", "PWD": "/Users/Ann"}
    for name, value in (variables | {"EOS_TOKEN": "<|endoftext|>"}).items():
        monkeypatch.setenv(name, value)
    text = "postgres /etc/sa.json /Users/Ann <|endoftext|>"
    assert redact(text) == text


ORDINARY_PARAMS = {
    "pad_token": "[PAD]",
    "eos_token": "<|end_of_text|>",
    "unk_token": "unknown_token_1",
    "tile_token": "<|tile|>",
    "word_delimiter_token": "|",
    "pad_token_id": 50256,
    "max_tokens": 100_000,
    "tokenizer": "bert-base-uncased",
    "sort_key": "length",
    "label_key": "fine_label",
    "key": "image",
    "cache_key": HASH,
    "commit": HASH,
    "prng_key": 123456789,
    "use_auth_token": True,
    "hub_token": None,
    "api_key": "",
    "hf_token": "${oc.env:HF_TOKEN}",
    "credentials": "/home/ann/key",
    "password_file": "pw.txt",
    "label2id/password": 3,
    "token/type": "wordpiece",
    "forward_pass": "fused",
    "author": "ann",
    "signature": "question -> answer",
    "separator": "***",
    "class_token": "classification",
    "placeholder_token": "my-cat-toy-concept",
    "task": "image-classification",
    "columns": ("token", "label_level_2"),
    "flags": ("--use-auth-token", "--fp16"),
    "cls_pw": "1.0",
    "layer_pat": "encoder_layer_11_attention",
    "special_tokens/tool": "tool_call_begin_marker_1",
}
ORDINARY_TEXTS = [
    "https://example.com",
    "http://localhost:8080",
    "https://example.com/data?sort_key=date&key=image&page_token=2",
    "https://medium.com/@ann/post",
    "https://ann@bitbucket.org/a.git",
    "http://[::1]:80/a@b",
    "git@github.com:a/b.git",
    "hf://datasets/a/b@main",
    "ann@example.com",
    "mailto:ann@example.com",
    "12:30",
    "My password is hunter2, so keep it secret.",
    "Password: a word that lets you in",
    'Write password = "hunter2" and token="abc" in the file',
    "Send Authorization: Bearer YOUR_ACCESS_TOKEN_HERE",
    "task-classification0123456789abc",
    "sk-learn-baseline-with-more-trees",
    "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",
    "***bold***",
    "Größe 大小",
    HASH,
]
ordinary = st.lists(st.sampled_from(ORDINARY_TEXTS), min_size=1, max_size=8)


@given(ordinary, st.sampled_from([" ", "\n", ",", ";", "|", "\t", "','", '":"']))
def test_ordinary_texts_come_back_byte_for_byte(parts, between):
    rows = [{"token": part, "password": part} for part in parts]
    texts = [between.join(parts), json.dumps(rows, separators=(",", ":"))]
    with MemoryTracker() as tracker:
        for text in texts:
            tracker.log_text("text", text)
        tracker.log_table("table", [{"token": part, "cell": row} for part, row in zip(parts, rows, strict=True)])
        tracker.log_params({"prompt": texts[0]})
    *stored, table = [event.read().decode() for event in tracker.events if hasattr(event, "read")]
    assert [*stored, tracker.params["prompt"]] == [*texts, texts[0]]
    assert [json.loads(cell) for _, cell in json.loads(table)["data"]] == rows


def test_ordinary_params_come_back_as_they_were():
    assert logged(ORDINARY_PARAMS) == ORDINARY_PARAMS


@given(ordinary, ordinary, st.sampled_from([" ", "\n", '","']))
def test_a_secret_among_ordinary_texts_takes_nothing_with_it(before, after, between):
    text = between.join([*before, "pg://u:{0}@db.org/x", "{1}", *after])
    assert redact(text.format("p@ss", f"hf_{RANDOM}")) == text.format("***", "***")


@pytest.mark.parametrize(
    "piece", ["ab://a:", "ab:/a:b@", "http://", "/?a=", "eyJ", "hf_", "Bearer ", "token='", "--a", "a.", "{a: ", "1"]
)
def test_a_hostile_text_ends(piece):
    """Quadratic time would take hours."""
    text = f"a://b:c@ ?token= {piece * (300_000 // len(piece))}"
    assert redact_command([text])[0].startswith("a://b:c@")
    without_secrets({"some_key": text[17:], "some_token": text[17:], text: "x"})


def test_no_message_has_a_raw_escape_code(reports):
    evil, spelled = "a\x1b[2J\x9b\r\nb", "a\\x1b[2J\\x9b\\r\nb"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResultbusWarning)
        warn(evil)
    report(evil)
    assert [str(caught[0].message), *reports()] == [spelled, f"resultbus: {spelled}"]
    assert (str(JournalError(evil)), str(ConfigError(evil, evil))) == (spelled, f"{spelled}: {spelled}")


@pytest.mark.parametrize(
    "text", ["a.py --password {}", "torchrun a.py --api-key {}", "+db.password={}", "Authorization: Basic {}"]
)
def test_a_command_in_a_param(text):
    assert logged({"command": text.format("YWJjOmRlZg==")}) == {"command": text.format("***")}


@pytest.mark.parametrize("folder", ["/workspace", "/Users/ann/proj"])
def test_the_working_folder_is_no_password(folder):
    params = {"pwd": folder, "data": f"{folder}/data"}
    assert logged(params) == params


def test_a_stops_reason_and_a_refused_metric_are_masked():
    assert RunStopped(1, "password=dummy-99", "").reason == "password=***"
    with pytest.raises(InvalidValueError, match=r"'password' is '\*\*\*'"):
        MemoryTracker().log_metrics({"password": "dummy-abcdef-99"})
