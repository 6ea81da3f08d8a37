"""Jobs: functions and commands that run under a lock, and are recorded in the ledger.

Start with `run.py`, which has a call's steps, and `decisions.py`, which says whether it may run.
"""
