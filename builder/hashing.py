"""The hash that names a run, a lock or a cached result."""

import hashlib
import json

_ENCODER = json.JSONEncoder(sort_keys=True, check_circular=False)


def fingerprint(*inputs: object) -> str:
    """A stable hash of JSON values."""
    return hashlib.sha256(_ENCODER.encode(inputs).encode()).hexdigest()
