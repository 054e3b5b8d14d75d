"""Keep programs that were written against an earlier release working. Nothing else in the builder knows old names."""
