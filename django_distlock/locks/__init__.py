"""Leases on top of any backend.

Follow a lock through four files: `lock` is the public class, `acquisition` waits for the grant,
`lease` holds it until the release, and `renewer` renews it and notices its loss.
`semaphore` and `multi` are built from such locks. `row_lock` is the transaction that guards writes.
"""
