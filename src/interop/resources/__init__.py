"""Memory resources, one to a file."""
