"""Telling a credential from a setting, by its name and by its look."""

import re
from collections.abc import Iterator
from itertools import pairwise

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These make a secret wherever they stand in a name, also at the end of a word, as in PGPASSWORD.
_SECRET_WORD = re.compile(
    r".*(secrets?|passwords?|passwd|passphrase|credentials?|(api|access|auth|private)(key|token)s?)"
    r"|authorization|bearer|cookies?|creds|jwt"
)
_SECRET_LAST_WORDS = {"pass", "pat", "auth", "pw", "sig", "signature"}
# Before `key` or `token`, these make it a credential, and the next make it a row's field or a tokenizer's token.
_CREDENTIAL_KINDS = set(_WORD.findall("api access auth private subscription license account session refresh hf hub"))
_DATA_KINDS = set(
    _WORD.findall(
        "answer prompt response label target question input output text content solution truth reward score "
        "source sort group field column row cache public stop eos bos pad unk sep mask end start special think "
        "thinking image tool first last per max min num"
    )
)
# After a secret's word, these make it a fact about the secret, as in HF_TOKEN_PATH and token_limit.
_ABOUT = set(
    _WORD.findall(
        "file path dir folder name names env var variable mode type id ids header field column url uri endpoint limit "
        "budget count length len size penalty level ttl timeout format prefix"
    )
)
_ISSUED = re.compile(
    r"(?<![\w-])(sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[abps]-[\w-]{20,}|AIza[\w-]{35}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,})"
)
_SCHEME = re.compile(r"(?i)(bearer|basic|token|api-?key) +(?=\S+$)")
_BEARER = re.compile(r"\bBearer +((?=\S*[\d_-])[\w.~+/=-]{8,})")
_USER_INFO = re.compile(r"://(?![^/\s]*\$\{)(?:([^/:@\s]*):([^/\s?#'\"]+)|([^/:@\s?#'\"]{16,}))@")
_PARAMETER = re.compile(r"[?&;]([\w.-]+)=(?!\$\{)([^&;#\s'\"<>)\\]+)")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["']?(?: ?= ?|: ?|(?= ) )["']?(?=((?:Bearer |Basic )?[^\s"',;&}]+))""")
_FIELD_NAME = re.compile(r"[a-z]{1,12}([_.][a-z]{1,12})*")
# No field or tokenizer's token is called like this: 16 or more letters and digits, mixed.
_RANDOM = re.compile(r"(?=.*[A-Za-z]\d+[A-Za-z]+\d)[A-Za-z0-9]{16,}")
_TAG = re.compile(r"<.*>|\[.*\]")
_STAND_IN = re.compile(r"(?i)empty|none|null|dummy|test|true|false|auto|.{0,3}|(\w+ )?\$\{.*")


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def is_about_a_secret(name: str) -> bool:
    """Whether a name is of a fact about a secret, such as the `user` and `type` that stand beside a password."""
    return bool(set(_words(name)) & (_ABOUT | {"user", "username", "host", "region", "scope", "scheme", "method"}))


def surely_names_a_secret(name: str) -> bool:
    """Whether a name, such as `api_key` or `PGPASSWORD`, marks a credential whatever its value looks like."""
    words = _words(name)
    if not words or "webhook" in words:
        return bool(words)
    if words[-1] in _ABOUT:
        return False
    if words[-1] in _SECRET_LAST_WORDS or (words[-1] == "pwd" and name != "PWD"):
        return not _DATA_KINDS.intersection(words)
    pairs = pairwise(words)
    is_credential = any(kind in _CREDENTIAL_KINDS and word.rstrip("s") in ("key", "token") for kind, word in pairs)
    return is_credential or any(_SECRET_WORD.fullmatch(word) for word in words)


def is_secret(name: str, value: str, is_variable: bool = False) -> bool:
    """Whether `value`, under the `name` of an option or of an environment variable, is a credential."""
    if _STAND_IN.fullmatch(value):
        return False
    if surely_names_a_secret(name):
        return True
    words = _words(name)
    kind = next((word for word in words if word.endswith("token") or word in ("key", "keys")), None)
    if not kind or words[-1] in _ABOUT or _TAG.fullmatch(value):
        return False
    # A variable such as REWARD_TOKEN names no field, and may hold a passphrase.
    if is_variable and name.isupper() and words[-1] == kind:
        return len(value) >= 8
    if _DATA_KINDS.intersection(words):
        return bool(_RANDOM.fullmatch(value))
    if len(value) < 8 or re.search(r"\s", without_scheme(value)):
        return False
    # As an option, `key: final_answer` names a field.
    return is_variable or kind.endswith("token") or not _FIELD_NAME.fullmatch(value)


def without_scheme(value: str) -> str:
    """The token of a value like `Bearer TOKEN`. Any other value comes back as it is."""
    found = _SCHEME.match(value)
    return value[found.end() :] if found else value


def found_in_text(text: str) -> Iterator[tuple[str, int, int]]:
    """(name, start, end) of what is a credential in any text: in a URL, after `Bearer`, or by its issuer's prefix."""
    for found in _USER_INFO.finditer(text):
        yield ("URL_PASSWORD", *found.span(2)) if found[2] else ("URL_TOKEN", *found.span(3))
        if found[1] and len(found[1]) >= 16:  # TOKEN:x-oauth-basic@
            yield "URL_TOKEN", *found.span(1)
    for found in _PARAMETER.finditer(text):
        if is_secret(found[1], found[2], is_variable=True):
            yield found[1], *found.span(2)
    for pattern in (_BEARER, _ISSUED):
        for found in pattern.finditer(text):
            yield "TOKEN", *found.span(1)


def assigned_in(setting: str) -> Iterator[tuple[str, str]]:
    """(name, value) of the credentials inside one setting: a header line, a flag, JSON or a connection string."""
    for found in _ASSIGNMENT.finditer(setting):
        is_prose = found[0].endswith(" ") and not re.search(r"^--|[:=]", found[0])
        if not is_prose and not _FIELD_NAME.fullmatch(found[2].rstrip(".!?")) and is_secret(found[1], found[2]):
            yield found[1], without_scheme(found[2])
