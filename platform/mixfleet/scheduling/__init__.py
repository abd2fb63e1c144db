"""The decisions. They take values and a time, and import neither Ray nor NVML."""
