"""The one rule for secrets. docs/guarantees.md states it for users.

A value is a secret by the name of its param or option, by a well-known form, or because a secret setting or variable
holds it. Names count only in settings and messages: a model's output about passwords is no secret.

Time is linear in the text. Each pattern either consumes what it has scanned, or scans a bounded stretch.
"""

import functools
import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, cast
from urllib.parse import quote

HIDDEN = "***"

# Names, as lower-case words with spaces between them, and with slashes between sections.
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[^A-Za-z/]+")
_OWNER = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|bearer|bot|client|comet|consumer|db|encryption|gh|git|github"
    "|gitlab|hf|hub|hugging ?face|licen[cs]e|mail|master|mlflow|mysql|neptune|oauth|openai|pg|private|proxy|redis"
    "|refresh|sas|secret|security|service|session|signing|slack|smtp|ssh|subscription|telegram|user|wandb"
)
_SECRET_NAME = re.compile(
    r"(?:passwords?|passwd|pass ?phrase|secrets?(?: value)?|credentials?|authorization|web ?hooks?(?: urls?)?"
    rf"|\b(?:pwd|auth|creds|cookie|access key id)|(?:^|/)(?:token|pass)|\b(?:{_OWNER})[ /]?(?:token|key|pass|pw)"
    r"|\b(?:credentials|creds|login)/pw"
    r"|\b(?:api|access|auth|secret) ?(?:keys|tokens)|(?:apprise|notify|notification)[ /]urls?|\btrackers\b.*\burls)$"
    r"|\b(?:secrets|passwords|api keys|webhooks)/[^/]*$"
)
# Under these names only the value tells: `cluster_token` may be a login, and `image_token` is a word of a vocabulary.
_TOKEN_NAME = re.compile(r"token$")
_KEY_NAME = re.compile(r"\b(?:key|pat)$|\b(?:credentials|creds|keys|tokens)/")
_HARMLESS_NAME = re.compile(
    r"\b(?:audio|blank|bos|class|cls|concept|delimiter|end|eos|eot|image|initializer|instance|mask|modifier|oov|pad"
    r"|padding|page|placeholder|sep|special|start|stop|think|unk|video)"
    r" token$|\b(?:cache|data|dataset|dedup|file|group|hash|idempotency|object|partition|primary|public|run|sort) key$"
)

# Values that are no secret under any name: switches, small numbers, placeholders, and paths of files that hold one.
_HARMLESS_VALUE = re.compile(
    r"(?i:|true|false|none|null|yes|no|on|off|auto|default|basic|bearer|oauth2?)|-?\d{1,3}|\$\{[^{}]*\}|<[^<>]*>"
    r"|\[[A-Z_]+\]|(?:~|\.\.?|/Users|/Volumes)/.*|/(?:app|content|root|workspace)|/[a-z\d]+/[\w./-]*"
    r"|[\w./-]+\.(?:json|pem|txt|ya?ml)"
)
_LIKE_A_TOKEN = re.compile(r"[A-Za-z\d][\w.+/=:|~-]{11,}", re.ASCII)
_LIKE_A_KEY = re.compile(r"(?=\D*\d)(?=.*[A-Za-z\d]{16})[\w+/=-]{20,}", re.ASCII)
# Where a name is weak evidence, this tells a secret from a column's name, or from code as in `token=args.token`.
_NO_WORD = re.compile(r"(?=\D*\d)(?=.*[A-Za-z\d]{12}).*", re.ASCII)

# Each alternative begins with a literal, which lets `re` skip quickly over ordinary text.
_KNOWN_TOKEN = re.compile(
    r"hf_(?!(?:[A-Z][a-z]{2,30}){1,12}\b)[A-Za-z\d]{30,}"  # Hugging Face, but not hf_AutoModelFor...
    r"|sk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z\d]{20,})"  # OpenAI, Anthropic, OpenRouter
    r"|gh[pousr]_[A-Za-z\d]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{20,}"  # GitHub, GitLab, Slack
    r"|A[KS]IA[A-Z\d]{16}\b|AIza[\w-]{35}\b|dapi[a-f\d]{32}\b|wandb_v1_\w{20,}"  # AWS, Google, Databricks, W&B
    r"|eyJ(?<![\w-]eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",  # A JSON web token
    re.ASCII,
)
_GLUED = re.compile(r"(?<=[A-Za-z\d])(?<!\\[nrt])")  # As "sk-" is in "task-". JSON writes a line break as \n.
# Apprise's best-known services. All of such a URL is its login.
_NOTIFY_SCHEMES = (
    "apprise apprises bark barks dingtalk discord feishu form forms gchat gotify gotifys ifttt json jsons lark mailgun "
    "mailto mailtos matrix matrixs mmost mmosts msteams ntfy ntfys opsgenie pagerduty pbul pover rocket rockets "
    "sendgrid slack tgram twilio wecombot workflow workflows zulip"
)
_AFTER_NOTIFY_SCHEME = "|".join(rf"(?<=\b{scheme}://)" for scheme in _NOTIFY_SCHEMES.split())
# People paste passwords unescaped, so one runs to the first "@" before a full host name, or else to the last.
# "host:5000/a@b" is a port and a path, and "image:tag@sha256:" a digest. pathlib leaves one slash of the two.
_PASSWORD = (
    r"""(:/(?<=[A-Za-z\d]{2}:/)/?[^\s/:"'<>\[\]()\\,;|?#]*:)(?!\d{1,5}[/?,;|')\]]|[/\\@])"""
    r"""(?:[^\s"/]*?(?:(?<!:)/[^\s"/]*?){0,4}?(?=@[\w-]+\.[\w.-]+(?![\w.@!$%&*+^#-]))"""
    r"""|[^\s"/]*(?:(?<!:)/[^\s"/]*){0,4}(?=@[\w\[](?!ha256:)))"""
)
# What a text must have for a pattern to be tried, and the pattern. Its first group stays, and the rest is the secret.
_FORMS = [
    (hint, re.compile(pattern, re.ASCII))
    for hint, pattern in (
        ("://", rf"""(://)(?:{_AFTER_NOTIFY_SCHEME})[^\s"'<>,\]]{{8,}}"""),
        ("@", _PASSWORD),
        ("@", r"(https?://?)(?=[A-Za-z-]*[\d_])[\w-]{8,}(?=@[^@/\s]*(?![^/\s]))"),  # A token in a user's place.
        # Errors of HTTP clients often quote only the path. These are Slack's, Discord's, Telegram's and Teams'.
        ("/services/T", r"(/services/)T[A-Z\d]+/B[A-Z\d]+/\w+"),
        ("hooks.slack.com/", r"(hooks\.slack\.com/\w+/)[\w/-]{20,}"),
        ("/api/webhooks/", r"(/api/webhooks/)\d+/[\w-]+"),
        ("/bot", r"(/bot)\d+:[\w-]{16,}"),
        ("/IncomingWebhook/", r"(/IncomingWebhook/)[\w/-]{20,}"),
        ("Authorization: Basic ", r"(Authorization: Basic )[A-Za-z\d+/]{8,}={0,2}"),
        ("Bearer ", r"(Bearer )(?=[A-Za-z_.-]*\d)[\w.~+/=-]{16,}"),
        ("PRIVATE KEY-----", r"(PRIVATE KEY-----)(?:\s|\\n){1,4}[A-Za-z\d+/]{40}[\w+/=\s\\]*"),
    )
]
_PATH_AND_QUERY = re.compile(r"""/[^\s"'<>]+""")
_QUERY_FIELD = re.compile(r"[?&;](?P<name>[\w.-]{1,60})=(?P<value>[^&;#?,)\]}\\]+)")
_SIGNATURE = re.compile(r"sig|.*signature", re.IGNORECASE)
_MASKED_URI = re.compile(r"[:/]\*\*\*@|[?&;][\w.-]{1,60}=\*\*\*(?!\*)")

# As in api_key=x, "token": "x", --password x and ['--password', 'x']. "Invalid token: ..." is prose.
_SETTING = re.compile(
    r"""(?<![\w.-])(?:(?P<option>--?)|(?![.-]))(?P<name>\w[\w.-]{0,99})"""
    r"""(?:=|["']: ?|(?(option)(?: |["'], )(?!["']?--)|(?!)))"""
)
_SETTING_VALUE = re.compile(r"""(?:"(?P<double>[^"\n]*)|'(?P<single>[^'\n]*)|(?P<bare>[^\s,;&(){}\[\]"']*))""")
_MADE_OF_SETTINGS = re.compile(r"""\[?\{\s*["']|--?\w|\+{0,2}[\w.]+[=(]|python\S* |(?:[\w./:=+-]+ ){1,8}--\w""")
_OPTION = re.compile(r"--|-[A-Za-z]{1,2}$")
_NAMED_WORD = re.compile(r"([+-]{0,2}\w[\w.\[\]-]*)(=|: ?)(?!/)(.*)", re.DOTALL)
_FLOW_FIELD = re.compile(r"(?<=[{,]) ?(?P<name>[\w.-]+): (?P<value>[^,{}\[\]]+)")

# Searching for a short secret, or for a plain word such as "postgres", would destroy innocent texts.
_SHORTEST_SEARCHED = 8
_PLAIN_WORD = re.compile(r"[a-z]{,10}")
_SHORTEST_UNMISTAKABLE = 16
_MOST_REMEMBERED = 200  # A listing of old runs may come upon another secret in each.


def redact(text: str) -> str:
    """Mask what has a well-known form in `text`, and what a secret setting or variable holds. The rest stays."""
    if len(text) < _SHORTEST_SEARCHED:
        return text
    for secret in _known.found_in(text):
        if len(secret) >= _SHORTEST_UNMISTAKABLE:
            text = text.replace(secret, HIDDEN)
        else:  # Not as part of a longer word or number.
            text = re.sub(rf"(?<![A-Za-z\d]){re.escape(secret)}(?![A-Za-z\d])", HIDDEN, text)
    text = _KNOWN_TOKEN.sub(lambda token: token[0] if _GLUED.match(token.string, token.start()) else HIDDEN, text)
    for hint, form in _FORMS:
        if hint in text:
            text = form.sub(rf"\1{HIDDEN}", text)
    if "=" in text and _QUERY_FIELD.search(text):
        text = _PATH_AND_QUERY.sub(lambda path: _QUERY_FIELD.sub(_redact_field, path[0]), text)
    return text


def redact_message(text: str) -> str:
    """Like :func:`redact`, for a text that may quote settings, such as an exception's. Their names count too."""
    pieces: list[str] = []
    copied = 0
    for start, end in _quoted_secrets(text):
        pieces += [text[copied:start], HIDDEN]
        copied = end
    return redact("".join([*pieces, text[copied:]]))


def redact_command(words: Sequence[str]) -> list[str]:
    """The words of a command line, without secrets."""
    return [redact_message(word) for word in _masked_by_option(words)]


def without_secrets(settings: Any, name: str = "") -> Any:
    """JSON-like `settings`, nested or by flat key, with each secret masked. `name` is their own key, if they have one.

    The secrets among them are masked from now on in every other text too.
    """
    for key, value in _leaves(settings, name):
        if is_secret(key, value):
            remember(value)
        for token in _tokens_within(value):
            remember(token)
    return _masked(settings, name)


def with_masked_fields(value: Any, mask: str = HIDDEN) -> Any:
    """A named tuple's items, with `mask` for each secret, since it is stored without its names. Else `value`."""
    names = getattr(value, "_fields", ()) if isinstance(cast("object", value), tuple) else ()
    if not names:
        return value
    secret = {at for at, (name, item) in enumerate(zip(names, value, strict=False)) if is_secret(name, item)}
    for at in secret:
        remember(value[at])
    return [mask if at in secret else item for at, item in enumerate(value)]


def is_secret(name: str, value: object) -> bool:
    """Whether `value` is a secret because its param, option or variable has this `name`."""
    if not isinstance(value, str) and type(value) is not int:
        return False
    test = _test_for(name)
    return test is not None and not _HARMLESS_VALUE.fullmatch(str(value)) and bool(test.fullmatch(str(value)))


def is_masked(name: str, text: str) -> bool:
    """Whether the name of a setting, or the place of the stars in its `text`, shows that they stand for a secret."""
    if HIDDEN not in text:
        return False
    is_in_uri = "/" in text and _MASKED_URI.search(text) is not None
    return is_in_uri or (text == HIDDEN and _test_for(name) is _ANYTHING)


def may_stand_for(masked: str, text: str) -> bool:
    """Whether `text` is `masked`, with anything in the place of each mask."""
    return fnmatchcase(text, "?*".join(map(glob.escape, masked.split(HIDDEN))))


def remember(secret: object) -> None:
    """From now on, mask this value wherever it stands in a text."""
    _known.add(os.fsdecode(secret) if isinstance(secret, bytes) else str(secret))


def known_secrets() -> list[str]:
    """All that :func:`redact` searches for, so that another process of ours can mask them too."""
    return _known.all()


class _KnownSecrets:
    """What this process's secret variables, options and settings hold. Each step is atomic, so it needs no lock."""

    def __init__(self) -> None:
        self._remembered: dict[str, None] = {}
        self._environment: object = None
        self._of_the_process: list[str] = []

    def add(self, secret: str) -> None:
        for spelling in _spellings(secret):
            self._remembered[spelling] = self._remembered.pop(spelling, None)
        for oldest in list(self._remembered)[:-_MOST_REMEMBERED]:
            self._remembered.pop(oldest, None)

    def found_in(self, text: str) -> list[str]:
        """The longest first, since one may hold another."""
        return sorted([secret for secret in self.all() if secret in text], key=len, reverse=True)

    def all(self) -> list[str]:
        # This runs for each cell of a table. Going through `os.environ` itself takes a hundred times as long.
        environment = getattr(os.environ, "_data", os.environ)
        if environment != self._environment:
            seen = dict(environment)
            self._of_the_process = [spelling for secret in _secrets_of_the_process() for spelling in _spellings(secret)]
            self._environment = seen
        return [*self._of_the_process, *self._remembered]


_known = _KnownSecrets()
_ANYTHING = re.compile(".+", re.DOTALL)


def _secrets_of_the_process() -> Iterator[str]:
    for name, value in os.environ.copy().items():
        if name not in ("PWD", "OLDPWD") and is_secret(name.replace("__", "/"), value):
            yield value
            yield from value.replace(",", " ").split() if "://" in value else ()  # Apprise takes several URLs.
    for word, masked in zip(sys.orig_argv, _masked_by_option(sys.orig_argv), strict=True):
        if masked.endswith(HIDDEN) and masked != word:
            yield word[len(masked) - len(HIDDEN) :]
        yield from _tokens_within(word)


def _spellings(secret: str) -> set[str]:
    """As it is, and as a URI or a `repr` has it. None for one that cannot be searched for."""
    if len(secret) < _SHORTEST_SEARCHED or _PLAIN_WORD.fullmatch(secret) or HIDDEN in secret:
        return set()
    return {secret, quote(secret, safe="", errors="replace"), repr(secret)[1:-1]}


@functools.lru_cache(maxsize=8192)
def _test_for(name: str) -> re.Pattern[str] | None:
    """What a value must look like to be a secret under this `name`. None if no value is."""
    sections = (_WORD_BREAK.sub(" ", section).strip().lower() for section in re.split("[/.]", name[-200:]))
    words = "/".join(filter(None, sections))  # An index in a list is left out, as are all digits.
    if _SECRET_NAME.search(words):
        return _ANYTHING
    if _HARMLESS_NAME.search(words):
        return None
    if _TOKEN_NAME.search(words):
        return _LIKE_A_TOKEN
    return _LIKE_A_KEY if _KEY_NAME.search(words) else None


def _quoted_secrets(text: str) -> Iterator[tuple[int, int]]:
    """The start and the end of each secret among the settings that `text` quotes."""
    end = 0
    for setting in _SETTING.finditer(text):
        if setting.start() >= end and _test_for(setting["name"]) is not None:
            value = cast("re.Match[str]", _SETTING_VALUE.match(text, setting.end()))
            start, end = value.span(value.lastgroup or 0)
            if is_secret(setting["name"], text[start:end]):
                yield start, end


def _tokens_within(value: object) -> list[str]:
    """The secrets in a value such as ``A=1,HF_TOKEN=...`` that are worth searching for in other texts."""
    if not isinstance(value, str) or not _MADE_OF_SETTINGS.match(value):
        return []
    return [value[start:end] for start, end in _quoted_secrets(value) if _NO_WORD.fullmatch(value, start, end)]


def _redact_field(field: re.Match[str]) -> str:
    if is_secret(field["name"], field["value"]) or (field[0][0] in "?&" and _SIGNATURE.fullmatch(field["name"])):
        return field[0].removesuffix(field["value"]) + HIDDEN
    return field[0]


def _masked_by_option(words: Sequence[str]) -> Iterator[str]:
    """For ``--name value``, ``name=value`` and a header's ``Name: value``. An option may take several values."""
    option = ""
    for word in words:
        if is_secret(option, word) and not _OPTION.match(word):
            yield HIDDEN
            option = option if option.endswith(("keys", "tokens", "urls")) else ""
            continue
        named = _NAMED_WORD.fullmatch(word)
        option = word if word.startswith("-") and not named else ""
        if named and is_secret(named[1], named[3]):
            yield named[1] + named[2] + HIDDEN
        elif named and named[1].lstrip("+-").startswith("trackers") and "urls" in named[3]:
            yield word[: word.index("urls", len(named[1])) + len("urls")] + f": {HIDDEN}"
        else:  # An override may hold a YAML mapping.
            yield _FLOW_FIELD.sub(_redact_field, word)


def _named_items(items: Sequence[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Each item of a list with the name that it goes by. That is the list's `name`, unless the item before names it.

    An option does so, as in ``sys.argv``, and the first of a pair, as in a list of headers.
    """
    before = None
    for item in items:
        is_named = False
        if isinstance(before, str) and isinstance(item, str) and is_secret(before, item):
            is_option = before.startswith("-") and "=" not in before and not _OPTION.match(item)
            is_named = is_option or (len(items) == 2 and _NO_WORD.fullmatch(item) is not None)
        yield cast("str", before) if is_named else name, item
        before = item


def _leaves(settings: Any, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(settings, dict):
        for key, value in cast("dict[Any, Any]", settings).items():
            yield from _leaves(value, f"{name}/{key}" if name else str(key))
    elif isinstance(settings, list | tuple):
        for key, value in _named_items(cast("Sequence[Any]", settings), name):
            yield from _leaves(value, key)
    else:
        yield name, settings


def _masked(settings: Any, name: str) -> Any:
    kind: Any = settings.__class__
    if isinstance(settings, dict):
        items = cast("dict[Any, Any]", settings).items()
        return kind({key: _masked(value, f"{name}/{key}" if name else str(key)) for key, value in items})
    if type(cast("object", settings)) in (list, tuple):
        return kind(_masked(value, key) for key, value in _named_items(settings, name))
    if is_secret(name, settings):
        return HIDDEN
    if isinstance(settings, str):
        return redact_message(settings) if _MADE_OF_SETTINGS.match(settings) else redact(settings)
    return settings
