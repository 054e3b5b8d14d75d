"""The hash that names a run, a lock or a cached result."""

import hashlib
import json


def fingerprint(*inputs: object) -> str:
    """A stable hash of JSON values."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
