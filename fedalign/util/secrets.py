"""Recognise tokens, keys and passwords, so that none is saved or shown."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_NAME = re.compile(
    r"(.*_)?(password|passwd|passphrase|secret|credentials?|authorization|cookie|apikey"
    r"|(api|access|secret|private|account|license)_key(_id)?"
    r"|(access|auth|api|hf|hub|bearer|session|refresh|sas|github)_token)"
    r"|token|auth|pwd"
)
# In each pattern the group is the secret.
_VALUES = [
    re.compile(pattern)
    for pattern in (
        r"://([^/\s@:]*:[^/\s]+|[\w-]{20,}(?=@(?![\w-]+\.(?:blob|dfs)\.)))@",
        r"(?i)[?&;](?:[\w-]{0,20}(?:token|signature|password|secret|api_?key)|sig|key)=([^&;\s'\"]+)",
        r"\b(?:Bearer|Basic) ([\w.~+/=-]{16,})",
        r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{30,}|AKIA[A-Z0-9]{16})",
        r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(.+)",
    )
]
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*(?=(["'“][^"'”]{0,2000}|[^\s,;}]{1,2000}))""")
_HIDDEN = "***"


# Every load of a config asks about each of its keys.
@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether the last part of the dotted `name` is what a secret is called, as `token` is and `pad_token` is not."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2]).lower()
    return bool(_NAME.fullmatch(words))


def is_secret(key: str, value: Any) -> bool:
    """Whether the setting `key` holds a secret, by its name or by the look of its `value`. `token = true` does not."""
    if isinstance(value, Mapping):
        return any(is_secret(str(name), inner) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return any(is_secret(key, item) for item in value)
    if is_secret_name(key):
        return isinstance(value, str | bytes | int) and not isinstance(value, bool) and value != ""
    return isinstance(value, str) and any(pattern.search(value) for pattern in _VALUES)


def redacted(text: str) -> str:
    """`text` without the secrets that it quotes, those in environment variables among them."""
    secrets = [value for name, value in os.environ.items() if name != "PWD" and is_secret_name(name) and len(value) > 7]
    secrets += [match[1] for pattern in _VALUES for match in pattern.finditer(text)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    for match in reversed(list(_ASSIGNMENT.finditer(text))):
        # After a colon, only a quoted value counts: "token: ..." also begins a sentence about the setting.
        is_value = "=" in match[0] or match[2][0] in "\"'“"
        if is_value and is_secret_name(match[1]) and match[2].lower() not in ("true", "false"):
            text = text[: match.start(2)] + _HIDDEN + text[match.end(2) :].lstrip("\"'”")
    return text
