"""uv's settings, as they are copied from the user's file into one of ours."""

from pathlib import Path
from typing import Any

_PLACES = ("find-links", "index-url", "extra-index-url", "url")


def anchored(setting: Any, folder: Path, key: str = "") -> Any:
    """A folder of wheels is named relative to the settings file, and the copy lies elsewhere."""
    if isinstance(setting, dict):
        return {name: anchored(value, folder, name) for name, value in setting.items()}
    if isinstance(setting, list):
        return [anchored(value, folder, key) for value in setting]
    return str(folder / setting) if key in _PLACES and "://" not in setting else setting
