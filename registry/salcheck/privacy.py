"""Takes secrets and absolute paths out of settings and messages, before they are published."""

import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|(^|_)pwd|credential|(^|_)auth|authorization|cookie"
    r"|(^|_|api|access|secret|private|license|account|subscription|wandb)key(_id)?|_pass)s?$"
)
# These name an entry of a dict.
_ENTRY_NAME = re.compile(
    r"(input|output|image|label|mask|target|feature|logit|state|sort)s?_keys?$"
)
_SECRET_TEXT = re.compile(
    r"\b(?:hf_|gh[pousr]_|sk-|AKIA)[A-Za-z0-9][\w-]*[A-Za-z0-9]{15}[\w-]*"  # Well-known tokens.
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?i:(?<=token=)|(?<=password=)|(?<=secret=)|(?<=api_key=))'?[^\s;,&)'<]+'?"
    r"|(?<=://)[^\s/'\"]+(?=@)"  # The user and password in an address.
)
_QUERY = re.compile(r"(://[^\s?'\"]*\?)([^\s'\"]+)")
_HIDDEN = re.compile(r"<hidden-[0-9a-f]{4}>")
_WORD = r"[^\s/\\'\"]+"
_FOLDERS = re.compile(
    rf"(?:file://|(?<![\w.:/\\~>)\]*}}-]))(?:/|[A-Za-z]:[/\\]+|\\\\+)"
    rf"(?:{_WORD}(?: {_WORD}){{0,3}}[/\\]+)+"
)
# A shorter secret could be any word of a message.
_LEAST_LENGTH_IN_TEXT = 4


def public(value: Any, secrets: Collection[str] = (), paths: bool = True) -> Any:
    """Plain data with its secrets hidden, and with only the last part of each absolute path."""
    if isinstance(value, Mapping):
        return {
            key: _hidden(item) if _is_secret(key, item) else public(item, secrets, paths)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [public(item, secrets, paths) for item in value]
    if not isinstance(value, str) or _HIDDEN.fullmatch(value):
        return value
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _LEAST_LENGTH_IN_TEXT:
            value = value.replace(secret, _hidden(secret))
    value = _SECRET_TEXT.sub(lambda found: _hidden(found[0]), value)
    value = _QUERY.sub(lambda found: found[1] + _hidden(found[2]), value)
    return _FOLDERS.sub(".../", value) if paths else value


def secrets_in(value: Any, secret: bool = False) -> set[str]:
    """The texts that `public` hides for their names, since an error may quote them."""
    if isinstance(value, Mapping):
        return {s for k, v in value.items() for s in secrets_in(v, secret or _is_secret(k, v))}
    if isinstance(value, list | tuple):
        return {text for item in value for text in secrets_in(item, secret)}
    return {value} if secret and isinstance(value, str) else set()


def _is_secret(key: object, value: Any) -> bool:
    """Numbers and switches, such as `class_token = true`, are no secrets."""
    if isinstance(value, bool | float | None) or (
        isinstance(value, int) and "passw" not in str(key)
    ):
        return False
    parts = str(key).lower().replace("-", "_").split(".")
    return any(_SECRET_NAME.search(part) and not _ENTRY_NAME.search(part) for part in parts)


def _hidden(secret: Any) -> str:
    """Four digits of a hash show that two values differ, and are too few to tell which they are."""
    if _HIDDEN.fullmatch(text := str(secret)):
        return text
    return f"<hidden-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:4]}>"
