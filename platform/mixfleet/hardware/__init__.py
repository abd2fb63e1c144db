"""Cards, pools and hosts, read through NVML or from a fleet file."""
