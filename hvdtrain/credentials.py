"""Recognises tokens and passwords in options and in text, so that nothing that we write shows one."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
SECRET_NAME = re.compile(
    r"(\w+_)?(token|password|passwd|passphrase|secret|credentials?|authorization"
    r"|(api|access|auth|secret|private|account|licen[cs]e|wandb)_?key)"
)
# A transformer's own tokens, whose options may be text, such as pad_token=[PAD].
MODEL_TOKEN = re.compile(
    r"(\w+_)?(class|cls|dist|distill|distillation|reg|register|prefix|patch|image|query|pool|pooling|readout"
    r"|mask|pad|unk|sep|bos|eos|start|end|special)_token"
)
URL_SIGNATURES = ("key", "sig", "signature", "x_amz_signature", "x_goog_signature")
# A URL that has passed through pathlib has one slash left.
URL_USER = re.compile(r"(\w://|\b(?:https?|s?ftp|s3):/)[^\s/]+@")
ASSIGNMENT = re.compile(r"""(--[\w-]+=|^(?!--)|[?&,;\s'"](?!--))([\w-]+)=([^\s&,;'"]+)""")
HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
SWITCH_WORDS = ("true", "false", "none", "null")


def is_secret(name: str, value: Any) -> bool:
    """A switch is no secret, such as token=true. Nor is a number of tokens, though a password may be a number."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if not SECRET_NAME.fullmatch(name) or MODEL_TOKEN.fullmatch(name):
        return False
    if str(value).lower() in ("", *SWITCH_WORDS):
        return False
    counts_tokens = name.endswith("token") and re.fullmatch(r"[-\d.,\[\] ]+", str(value))
    return not counts_tokens


def hide_credentials(text: str) -> str:
    """Drops the user and password from each URL, and hides the values of assignments such as ?token=VALUE."""

    def hide_value(match: re.Match[str]) -> str:
        before, name, value = match.groups()
        signs_url = before in ("?", "&") and name.lower().replace("-", "_") in URL_SIGNATURES
        return f"{before}{name}={HIDDEN}" if signs_url or is_secret(name, value) else match[0]

    text = URL_USER.sub(r"\1", text)
    text = ASSIGNMENT.sub(hide_value, text)
    return HUB_TOKEN.sub(HIDDEN, text)


def without_credentials(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that may be stored or shown."""

    def hidden(value: Any) -> Any:
        if isinstance(value, list):
            return [hidden(item) for item in value]
        return hide_credentials(value) if isinstance(value, str) else value

    return {name: hidden(value) for name, value in options.items() if not is_secret(name, value)}
