"""The request path, for HTTP and for handles."""
