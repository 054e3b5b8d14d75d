"""What runs containers. The rest of the builder sees only the protocol, and asks `choice` for an engine."""
