"""Everything that is, or emits, kernel code."""
