"""Reads /proc, NVML and cgroups. Sends nothing to any process."""
