"""What operators write: Serve configs and their arguments."""
