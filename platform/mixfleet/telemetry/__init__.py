"""What is recorded about each request."""
