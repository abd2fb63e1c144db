"""What the planner knows, and what it concludes. None of it touches Ray."""
