"""A distributed training test that runs inside an image, on GPUs or on the CPU."""

# Raise this when a check is added or becomes stricter. The builder's rules/suites.py says what each version must pass.
SUITE_VERSION = 2
