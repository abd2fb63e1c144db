"""The programs that run a checkpoint, and their supervision."""
