"""bubblewrap as an engine. It needs no daemon and no root."""
