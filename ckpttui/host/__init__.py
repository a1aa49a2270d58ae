"""Reads /proc, NVML, cgroups and the ledger. Sends nothing to any process."""
