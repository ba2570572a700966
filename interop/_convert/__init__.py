"""convert() and prefetch()."""
