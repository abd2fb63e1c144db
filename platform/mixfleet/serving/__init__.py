"""The Serve applications: builders, replicas and the planner."""
