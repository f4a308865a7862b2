"""Keeping the passwords and tokens in URIs and command lines out of files, trackers and messages."""

import os
import re
from collections.abc import Sequence

HIDDEN = "***"

# The password runs to the last "@", since people paste passwords without escaping them. "host:5000/a@b" is a port and
# a path, and "image:tag@sha256:" is a digest. One slash is enough, as that is what pathlib leaves of a URI.
_PASSWORD = re.compile(r"([a-z0-9]{2}://?[^/:]*:)(?!\d{1,5}[/?]).+@(?!sha256:)", re.IGNORECASE)
# Over HTTP a user name without a password is a token. Elsewhere it is a plain name (ssh://git@, abfss://container@).
_TOKEN_AS_USER = re.compile(r"(https?://?)[^/:?#]+@(?![^/]*@)", re.IGNORECASE)
_QUERY_SECRET = re.compile(
    r"([?&;][\w.-]{0,40}(?:password|passwd|pwd|secret|token|key|sig|signature|credential)=)[^&;#'\"]+", re.IGNORECASE
)
_WORD = re.compile(r"\S+")
# A name that ends so, as in --hf-token or wandb.apiKey, but not --tokenizer or --max-tokens.
_SECRET_NAME = r"(?:token|secret|password|passwd|passphrase|pwd|key|credentials?|auth|authorization)"
_SECRET_OPTION = re.compile(rf"--?[\w.-]*{_SECRET_NAME}", re.IGNORECASE)
_SECRET_SETTING = re.compile(rf"[\w.+-]*{_SECRET_NAME}=", re.IGNORECASE)
_SECRET_INSIDE = re.compile(
    rf"""({_SECRET_NAME}["']?\s*[:=]\s*)("[^"]*"|'[^']*'|(Bearer )?[^\s,}}&]+)""", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile(rf"\w*{_SECRET_NAME}|APPRISE_URLS", re.IGNORECASE)
# Hugging Face, OpenAI and Anthropic, GitHub, GitLab, Slack, AWS.
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|(?:sk-|gh[pos]_|github_pat_|glpat-|xox[bp]-)[\w-]{20,}|A[KS]IA\w{16})"
)
_URLS_OF_A_TRACKER = re.compile(r"""(urls[\w."']*\s*[:=]\s*).*""", re.DOTALL)
_SHORTEST_SECRET = 8


def redact(text: str) -> str:
    """Replace each password or token of a URI in `text` with ``***``."""
    return _WORD.sub(lambda word: _redact_uri(word[0]), text) if _may_hold_uri(text) else text


def redact_command(words: Sequence[str]) -> list[str]:
    """Replace with ``***`` what may be a secret: by the name of its option, by its form, or since a variable has it."""
    variables = (name for name in os.environ if _SECRET_VARIABLE.fullmatch(name) and not name.endswith("PWD"))
    known = [os.environ[name] for name in variables if len(os.environ[name]) >= _SHORTEST_SECRET]
    redacted: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        if _SECRET_OPTION.fullmatch(before) and not word.startswith("--"):
            word = HIDDEN
        elif setting := _SECRET_SETTING.match(word):
            word = setting[0] + HIDDEN
        elif word.lstrip("-").startswith("trackers"):  # An override that gives `notify` its URLs.
            word = _URLS_OF_A_TRACKER.sub(r"\1***", word)
        for secret in known:
            word = word.replace(secret, HIDDEN)
        word = _SECRET_INSIDE.sub(r"\1***", redact(word))
        redacted.append(_KNOWN_TOKEN.sub(HIDDEN, word))
    return redacted


def _may_hold_uri(text: str) -> bool:
    # Error messages often quote only a URI's path and query.
    return ":/" in text or ("?" in text and "/" in text)


def _redact_uri(word: str) -> str:
    if not _may_hold_uri(word):
        return word
    word = _PASSWORD.sub(r"\1***@", word)
    word = _TOKEN_AS_USER.sub(r"\1***@", word)
    return _QUERY_SECRET.sub(r"\1***", word)
