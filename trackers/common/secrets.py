"""Keeping the passwords and tokens in URIs out of files, trackers and messages."""

import re

# The password runs to the last "@", since people paste passwords without escaping them.
# "host:5000/a@b" is a port and a path, not a password.
_PASSWORD = re.compile(r"(://[^\s/:]*:)(?!\d+[/?#])\S+@")
# Over HTTP a user name without a password is a token. Elsewhere it is a plain name (ssh://git@, abfss://container@).
_TOKEN_AS_USER = re.compile(r"(https?://)[^\s/:?#]+@(?![^\s/]*@)", re.IGNORECASE)
_QUERY_SECRET = re.compile(
    r"([?&;][\w.-]{0,40}(?:password|passwd|pwd|secret|token|key|sig|signature|credential)=)[^\s&;#'\"]+", re.IGNORECASE
)


def redact(text: str) -> str:
    """Replace each password or token of a URI in `text` with ``***``."""
    if "://" in text:
        text = _TOKEN_AS_USER.sub(r"\1***@", _PASSWORD.sub(r"\1***@", text))
    return _QUERY_SECRET.sub(r"\1***", text)
