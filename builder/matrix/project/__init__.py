"""A team's own project: what its pyproject.toml and uv.lock ask for, and which files are its own."""
