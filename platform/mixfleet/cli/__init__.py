"""The `mixfleet` command."""
