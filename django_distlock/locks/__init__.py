"""Leases on top of any backend: reentrancy, deadlines, renewal and transactions."""
