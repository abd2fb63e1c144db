"""A checkpoint's format and memory needs, read from its metadata."""
