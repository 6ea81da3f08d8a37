class LockError(Exception):
    """The base of every error that taking or holding a lock can raise."""


class LockBusy(LockError):
    """Someone else held the lock for the whole wait."""

    _holder_task_id = ""


class LockLost(LockError):
    """The lease is no longer valid, and never will be again."""


class LockUnavailable(LockError):
    """The backend gave no answer, so nobody knows whether the lock is free."""


class Refused(LockUnavailable):
    """Not public. The server will not serve us until someone changes its set-up or ours."""
