"""The Docker engine. Only `sdk` imports Docker's own library."""
