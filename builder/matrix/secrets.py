"""Which settings of a source build are secrets. Those reach the build's process, and no file that we write."""

import re
from collections.abc import Mapping

from builder.network import redact

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY)S?(?![A-Z])|(?<![A-Z])(KEY|PAT|PASS|AUTH)(?![A-Z])",
    re.IGNORECASE,
)
# GitHub, GitLab, Hugging Face and AWS start their tokens so.
_TOKEN = re.compile(r"\b(gh[opsu]_|github_pat_|glpat-|hf_|AKIA|ASIA)[\w-]{16}")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _TOKEN.search(value)) or redact(value) != value


def secrets_among(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if is_secret(name, value)}
