"""Takes this machine's paths, user name and host name out of what is made to be passed on."""

import getpass
import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"(=])~?/[^\s'"()]+""")


def anonymous_value(value: Any) -> Any:
    """A setting or an option in which each path is cut to its last name. A name such as timm/resnet50 stays whole."""
    if isinstance(value, dict):
        return {name: anonymous_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return [anonymous_value(item) for item in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    is_path = value.startswith(("/", "~", ".")) or value.count("/") > 1 or os.path.exists(value)
    return anonymous_name(os.path.basename(value.rstrip("/")) if is_path else value)


def anonymous_text(text: str, known_paths: Iterable[str]) -> str:
    """In a sentence, only a path that is known can be told from the words after it if it has spaces."""
    for path in sorted(known_paths, key=len, reverse=True):
        text = text.replace(path, anonymous_value(path))
    text = ABSOLUTE_PATH.sub(lambda match: anonymous_value(match[0]), text)
    return _replace_words(text, _host_names(), "HOST")


def anonymous_name(name: str) -> str:
    """A folder may be named after its user or its host, as /scratch/$USER is."""
    name = _replace_words(name, _host_names(), "HOST")
    return _replace_words(name, _user_names(), "USER")


def _replace_words(text: str, words: list[str], placeholder: str) -> str:
    for word in filter(None, words):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", placeholder, text)
    return text


def _host_names() -> list[str]:
    host = socket.gethostname()
    return [host, host.partition(".")[0]]


def _user_names() -> list[str]:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return [getpass.getuser()]
    return []
