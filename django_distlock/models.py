"""The ledger (`Run`, `Job`, `Event`), which is public, and the locks' own tables, which are not."""

from typing import TYPE_CHECKING

from django.db import models

from django_distlock.db.fields import ExactCharField

if TYPE_CHECKING:  # type checkers know the values of Django's own fields
    from django.db.models import CharField, JSONField, TextField
else:
    from django_distlock.db.fields import CharField, JSONField, TextField


class Run(models.Model):
    """One run of a job, or one call that was skipped. Query it on `DISTLOCK_DATABASE`.

    Attributes:
        job: The job's name.
        key: The name of the lock or the semaphore that the call needed. With `keys`, a JSON list.
        tick: The start of the `once_per` period that the run belongs to, or None.
        status: One of `Run.Status`.
        reason: Why the call was skipped, or why the run failed.
        node: The node that the call was made on.
        pid: The id of the process on that node.
        task_id: The id of the Celery task, or "". A scheduled tick, a run by hand and a cron line
            with `--recover` get an id too. A recovered run has the id of the one that crashed.
        retries: How often Celery had retried the task before this run.
        token: The lease's fencing token, or None if the run did not start.
        started_at: When it started, on the database's clock.
        finished_at: When it ended, or None while it runs. For a crash, when that was noticed.
        error: The traceback of a failure. For a skip that dropped work, its reason.

    Example:
        Find a job's latest failure::

            failures = Run.objects.filter(job="shop.tasks.warm_cache", status=Run.Status.FAILED)
            print(failures.latest("started_at").error)
    """

    class Status(models.TextChoices):
        """How a run stands.

        Attributes:
            RUNNING: It has started, and has recorded no end.
            SUCCEEDED: The function returned.
            FAILED: The function raised an exception.
            RETRIED: The Celery task called `retry()`.
            SKIPPED: The call was skipped, and `reason` says why.
            LOST: Its lease was lost. `reason` says whether its code may still be running.
            CRASHED: Its process ended, or its lock passed on, before it recorded an end.
        """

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

    # The other fields are internal. They hold hashes, since MySQL cannot index long text and does
    # not compare it exactly. They are NULL where they do not apply, as it has no partial indexes.
    backend = CharField(max_length=255, editable=False)
    claim = CharField(max_length=40, editable=False)
    # Unique, so that only one of two copies of a message runs. It also finds this row again if the
    # reply to its INSERT was lost.
    attempt = CharField(max_length=64, null=True, editable=False)
    # Unique, so that only one run gets a tick.
    tick_claim = CharField(max_length=40, null=True, editable=False)
    # The hash of (job, key), on runs that started.
    series = CharField(max_length=40, null=True, editable=False)
    # The hash of (backend, key), until the run's end is recorded. With `limit` or `keys` it is ""
    # instead, since the key is not the name of a lock.
    running_under = CharField(max_length=40, null=True, editable=False)
    # `prune` keeps the row until then, since `once_per` or `min_interval` still needs it.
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
    """What operators have set for a job. The row appears when it is first called or listed.

    Change it in the admin or with `manage.py distlock`, which also record an `Event`.

    Attributes:
        name: The job's name, as in `Run.job`.
        paused: Whether its calls are skipped.
        nodes: The names or patterns of the nodes that it is pinned to. If the list is empty, the
            decorator's `nodes` applies.

    Example:
        List the paused jobs::

            Job.objects.filter(paused=True).values_list("name", flat=True)
    """

    name = ExactCharField(max_length=255, unique=True)
    paused = models.BooleanField(default=False)
    nodes = JSONField(default=list, blank=True)
    # The decorator's latest `once_per`. It is used only to show whether the job is overdue.
    once_per = TextField(blank=True, editable=False)

    class Meta:
        default_permissions = ("view",)
        permissions = [
            ("pause_job", "Can pause a job"),
            ("resume_job", "Can resume a job"),
            ("pin_job", "Can pin a job to nodes"),
            ("run_job", "Can run a job now"),
        ]

    def __str__(self) -> str:
        return self.name


class Event(models.Model):
    """An operator's action, or a switch to or from a fallback.

    Attributes:
        kind: One of `Event.Kind`.
        subject: The name of the lock, the job or the alias.
        detail: What changed.
        actor: The user who acted, or the node that made the switch.
        reason: Why.
        created_at: When, on the database's clock.

    Example:
        Find out who last released a lock by force::

            releases = Event.objects.filter(kind=Event.Kind.RELEASED, subject="report")
            print(releases.latest("created_at").actor)
    """

    class Kind(models.TextChoices):
        """What happened: a forced release, a change to a job, a run by hand, or a switch."""

        RELEASED = "released"
        PAUSED = "paused"
        RESUMED = "resumed"
        PINNED = "pinned"
        SWITCHED = "switched"
        STARTED = "started"

    kind = CharField(max_length=10, choices=Kind.choices)
    subject = TextField()
    detail = TextField(blank=True)
    actor = TextField()
    reason = TextField(blank=True)
    created_at = models.DateTimeField()

    # Finds this row again if the reply to its INSERT was lost.
    nonce = CharField(max_length=40, null=True, editable=False)
    # Unique together. Of the nodes that try to switch an alias, the one that stores this row wins.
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
    # These two are used to show whether the entry is overdue, and to prune it.
    next_due = models.BigIntegerField(null=True)
    seen_at = models.BigIntegerField()
    schedule = TextField(null=True)  # a job's `schedule`; NULL for an entry of Celery's
    # For django-celery-beat: a hash of the schedule that `tick` belongs to, or "disabled".
    signature = models.CharField(max_length=40, null=True)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["pending_since"], name="distlock_beat_pending")]

    def __str__(self) -> str:
        return self.name


class OwedRun(models.Model):
    """A call that must still start. Times are microseconds since 1970."""

    class Kind(models.TextChoices):
        TICK = "tick"
        BY_HAND = "by hand"
        RECOVERY = "recovery"

    class Route(models.TextChoices):
        """How the call is started."""

        JOB = "job"  # by calling or sending the declared job, with no arguments
        MESSAGE = "message"  # by sending `message` again
        COMMAND = "command"  # by a copy of a cron line that is waiting

    id = CharField(max_length=40, primary_key=True)
    kind = CharField(max_length=10, choices=Kind.choices)
    route = CharField(max_length=10, choices=Route.choices)
    job = ExactCharField(max_length=255)
    key = TextField()  # "" until it is known
    task_id = CharField(max_length=255)
    retries = models.IntegerField(default=0)
    fired_at = models.BigIntegerField()
    not_before = models.BigIntegerField(default=0)
    expires = models.BigIntegerField()
    tries = models.IntegerField(default=0)  # how often the sweep has started it, since a crash
    reason = TextField()  # why the last try did not run

    # A run with `recover` fills these in as it starts.
    attempt = CharField(max_length=64)  # how `Run.attempt` begins, for each of its runs
    message = TextField()  # JSON, with the task's arguments. Never show it.
    budget = models.IntegerField(default=0)
    # How many of its runs the sweep has found dead. Each allows one more run.
    crashes = models.IntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.job}: {self.kind}"


class WaitingMessage(models.Model):
    """The last message that `send_once` sent for a job and key. It waits until a run has its id."""

    id = CharField(max_length=40, primary_key=True)  # the hash of (job, key)
    task_id = CharField(max_length=255)
    expires = models.BigIntegerField()  # microseconds since 1970

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.task_id


class SchedulerRow(models.Model):
    """A scheduler or a beat that is alive, or lately was. Times are microseconds since 1970."""

    HEARTBEAT = 10  # seconds between updates of `seen_at`
    ALIVE_FOR = 30  # seconds after `seen_at`

    class Kind(models.TextChoices):
        SCHEDULER = "scheduler"
        BEAT = "beat"

    id = CharField(max_length=40, primary_key=True)
    kind = CharField(max_length=10, choices=Kind.choices)
    node = CharField(max_length=255)
    pid = models.IntegerField()
    jobs = JSONField()  # the names of those that it can start
    seen_at = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.kind} on {self.node} (pid {self.pid})"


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
    """Gives the admin a page and permissions for live locks. The page asks the backends."""

    class Meta:
        proxy = True  # not unmanaged: `dumpdata` would look for a table
        default_permissions = ("view",)
        permissions = [("release_livelock", "Can force the release of a lock")]


class Waiter(models.Model):
    """A place in a lock's queue. It decides the order of waiters, but never who holds the lock.

    A fallback also keeps each node's report of a failure here, since these rows expire.
    """

    lock_id = models.CharField(max_length=40)
    claim = models.CharField(max_length=40)
    label = models.TextField()
    doorbell = models.CharField(max_length=63)  # the NOTIFY channel that wakes the waiter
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
    epoch = models.BigIntegerField()  # counts switches, so it is odd while on the fallback
    switched = models.BigIntegerField()
    failed = models.BigIntegerField()  # when a node last could not reach the primary

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"epoch {self.epoch}"


class RedisNote(models.Model):
    """What a Redis must not forget with its data: that it is in use, or a forced release."""

    id = models.CharField(max_length=40, primary_key=True)
    expires = models.BigIntegerField(null=True)  # microseconds since 1970

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id


class Guard(models.Model):
    """The row that `transaction_lock` locks. If it locked the `LockRow`, renewals would wait."""

    id = models.CharField(max_length=40, primary_key=True)
    # Under MySQL's REPEATABLE READ each holder changes this, so that the next holder can tell
    # whether its snapshot is out of date.
    version = models.BigIntegerField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id
