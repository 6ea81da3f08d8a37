"""The ledger (`Run`, `Job`, `Event`), which is public, and the locks' own tables, which are not."""

from typing import TYPE_CHECKING

from django.db import models

from django_distlock.db.fields import ExactCharField

if TYPE_CHECKING:  # type checkers know the values of Django's own fields
    from django.db.models import CharField, JSONField, TextField
else:
    from django_distlock.db.fields import CharField, JSONField, TextField


class Run(models.Model):
    """One run or skip of a job."""

    class Status(models.TextChoices):
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        RETRIED = "retried"
        SKIPPED = "skipped"
        LOST = "lost"
        CRASHED = "crashed"

    job = CharField(max_length=255)
    key = TextField()
    tick = models.DateTimeField(null=True, blank=True)
    status = CharField(max_length=10, choices=Status.choices)
    reason = TextField(blank=True)
    node = CharField(max_length=255)
    pid = models.IntegerField(default=0)
    task_id = CharField(max_length=255, blank=True)
    retries = models.IntegerField(default=0)
    token = models.BigIntegerField(null=True, blank=True)
    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True, blank=True)
    error = TextField(blank=True)

    # The rest is bookkeeping. Digests stand in for text, which MySQL neither indexes whole nor
    # compares exactly, and NULL stands in for the partial indexes that it lacks.
    backend = CharField(max_length=255, editable=False)
    claim = CharField(max_length=40, editable=False)
    # Decides between two copies of one message, and finds the row again after a lost reply.
    attempt = CharField(max_length=64, null=True, editable=False)
    # Decides who runs a tick.
    tick_claim = CharField(max_length=40, null=True, editable=False)
    # (job, key), on runs that started.
    series = CharField(max_length=40, null=True, editable=False)
    # (backend, key), until the run's end is recorded.
    running_under = CharField(max_length=40, null=True, editable=False)
    keep_until = models.DateTimeField(null=True, editable=False)

    class Meta:
        default_permissions = ("view",)
        constraints = [
            models.UniqueConstraint(fields=["attempt"], name="distlock_run_attempt"),
            models.UniqueConstraint(fields=["tick_claim"], name="distlock_run_tick"),
        ]
        indexes = [
            models.Index(fields=["series", "started_at"], name="distlock_run_series"),
            models.Index(fields=["running_under"], name="distlock_run_running"),
            models.Index(fields=["task_id"], name="distlock_run_task"),
            models.Index(fields=["started_at"], name="distlock_run_started"),
            # By the end, which no other index orders, so that no planner prefers the one above.
            models.Index(fields=["job", "finished_at", "status"], name="distlock_run_job"),
        ]

    def __str__(self) -> str:
        return f"{self.job} on {self.node}: {self.status}"


class Job(models.Model):
    """A job's controls. The row appears when the job is first called."""

    name = ExactCharField(max_length=255, unique=True)
    paused = models.BooleanField(default=False)
    nodes = JSONField(default=list, blank=True)
    # As the code last declared it. It only tells operators whether the job is overdue.
    once_per = TextField(blank=True, editable=False)

    class Meta:
        default_permissions = ("view",)
        permissions = [
            ("pause_job", "Can pause a job"),
            ("resume_job", "Can resume a job"),
            ("pin_job", "Can pin a job to nodes"),
        ]

    def __str__(self) -> str:
        return self.name


class Event(models.Model):
    """An operator's action, or a switch to or from a fallback."""

    class Kind(models.TextChoices):
        RELEASED = "released"
        PAUSED = "paused"
        RESUMED = "resumed"
        PINNED = "pinned"
        SWITCHED = "switched"

    kind = CharField(max_length=10, choices=Kind.choices)
    subject = TextField()  # the name of a lock, a job or an alias
    detail = TextField(blank=True)
    actor = TextField()
    reason = TextField(blank=True)
    created_at = models.DateTimeField()

    # Finds the row again after a lost reply.
    nonce = CharField(max_length=40, null=True, editable=False)
    # Whoever stores a switch's next epoch has made that switch.
    switch = CharField(max_length=40, null=True, editable=False)
    epoch = models.BigIntegerField(null=True, editable=False)

    class Meta:
        default_permissions = ("view",)
        indexes = [models.Index(fields=["created_at"], name="distlock_event_created")]
        constraints = [
            models.UniqueConstraint(fields=["nonce"], name="distlock_event_nonce"),
            models.UniqueConstraint(fields=["switch", "epoch"], name="distlock_event_switch"),
        ]

    def __str__(self) -> str:
        return f"{self.subject} {self.kind} by {self.actor}"


class BeatEntry(models.Model):
    """What all beats share about one entry. Times are microseconds since 1970."""

    HEARTBEAT = 20  # seconds between a beat's updates of `seen_at`

    id = CharField(max_length=40, primary_key=True)
    name = TextField()
    # The last tick that was claimed or, until `fired`, the time that the entry counts from.
    tick = models.BigIntegerField()
    fired = models.BooleanField(default=False)
    pending_since = models.BigIntegerField(null=True)  # until the tick's publish returns
    # These two only tell operators whether it is overdue.
    next_due = models.BigIntegerField(null=True)
    seen_at = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["pending_since"], name="distlock_beat_pending")]

    def __str__(self) -> str:
        return self.name


class LockRow(models.Model):
    """Decides who holds a lock. Times are microseconds since 1970 on the database's clock."""

    id = models.CharField(max_length=40, primary_key=True)
    space = models.CharField(max_length=40)
    claim = models.CharField(max_length=40)
    label = models.TextField()
    token = models.BigIntegerField()
    granted = models.BigIntegerField()
    expires = models.BigIntegerField()
    revoked = models.BooleanField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.label


class LiveLock(LockRow):
    """Carries the admin's page and permissions for every backend's locks. Its rows are not read."""

    class Meta:
        proxy = True  # not unmanaged: `dumpdata` would look for a table
        default_permissions = ("view",)
        permissions = [("release_livelock", "Can force the release of a lock")]


class Waiter(models.Model):
    """A place in a lock's queue. It decides only the order."""

    lock_id = models.CharField(max_length=40)
    claim = models.CharField(max_length=40)
    label = models.TextField()
    doorbell = models.CharField(max_length=63)
    expires = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["claim"], name="distlock_waiter_claim")]
        indexes = [models.Index(fields=["lock_id", "id"], name="distlock_waiter_queue")]

    def __str__(self) -> str:
        return self.label


class SwitchRow(models.Model):
    """Which store an alias with a FALLBACK uses. Times are microseconds since 1970."""

    id = models.CharField(max_length=40, primary_key=True)
    epoch = models.BigIntegerField()  # odd while it is the table
    switched = models.BigIntegerField()
    failed = models.BigIntegerField()  # when a node last could not reach the primary

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"epoch {self.epoch}"


class Guard(models.Model):
    """The row that `transaction_lock` locks. Not the `LockRow`, or renewals would wait on it."""

    id = models.CharField(max_length=40, primary_key=True)
    # Changed by each holder under MySQL's REPEATABLE READ, so that an older snapshot shows.
    version = models.BigIntegerField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id
