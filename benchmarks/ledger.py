"""Filling a PostgreSQL ledger with a month of records, in SQL."""

from django.db import connection

NOW = "(extract(epoch FROM now()) * 1e6)::bigint"
CUSTOMERS = "customers"  # the job that has a stored schedule for each key


def digest(*parts):
    """`utils.text.digest`, of SQL expressions."""
    joined = " || '\\x00'::bytea || ".join(f"({part})::text::bytea" for part in parts)
    return f"left(encode(sha256({joined}), 'hex'), 40)"


def insert(model, source, **columns):
    """A row for each of `source`'s. `columns` are SQL, and the other fields get their defaults."""
    rest = [f for f in model._meta.fields if f.column not in columns and not f.primary_key]
    defaults = [f.get_db_prep_save(f.get_default(), connection) for f in rest]
    names = ", ".join(f'"{name}"' for name in (*columns, *(f.column for f in rest)))
    values = ", ".join([*columns.values(), *(f"%s::{f.cast_db_type(connection)}" for f in rest)])
    with connection.cursor() as cursor:
        sql = f"INSERT INTO {model._meta.db_table} ({names}) SELECT {values} FROM {source}"
        cursor.execute(sql, defaults)


def add_runs(source, **columns):
    """`source` has the columns n, job, key, status, node and at."""
    from django_distlock.models import Run

    usual = {
        **{name: name for name in ("job", "key", "status", "node")},
        "reason": """CASE status WHEN 'skipped' THEN 'The lock is held by web-1 (pid 4242).'
            WHEN 'failed' THEN 'ValueError: no seats' ELSE '' END""",
        "error": "CASE status WHEN 'failed' THEN repeat('  File tasks.py\n', 60) ELSE '' END",
        "task_id": "md5(job || n)::uuid",
        "started_at": "at",
        "finished_at": "at + random() * interval '2 s'",
        "began": "status <> 'skipped'",
        "backend": "'default'",
        "prefix": "'distlock'",
        "nonce": "md5(job || ':' || n)",
        "series": digest("job", "key"),
    }
    insert(Run, source, **usual | columns)


def add_customers(keys):
    """Each key has a daily schedule and a run. Half have failed, and one in twenty waits."""
    from django_distlock.jobs.arguments import Arguments
    from django_distlock.models import Call, Schedule

    each = f"""(SELECT n, '{CUSTOMERS}' AS job, 'report:' || n AS key, 'web-1' AS node,
        CASE mod(n, 2) WHEN 0 THEN 'failed' ELSE 'succeeded' END AS status,
        now() - interval '23 h' * (1 - n::float / {keys}) AS at
        FROM generate_series(1, {keys}) n) keys"""
    add_runs(each, schedule="key", tick="at", kind="'tick'", zone="'UTC'", given="1")
    daily = {"when": "'1d'", "timezone": "'UTC'", "next_run": "at + interval '1 day'"}
    given = {"args": "jsonb_build_array(n)", "shape": f"'{Arguments([1]).shape}'"}
    insert(Schedule, each, name="key", job="job", handle="md5(key)::uuid", **daily, **given)
    waits = f"CASE mod(n, 20) WHEN 0 THEN {NOW} END"
    insert(
        Call,
        each,
        **{"id": "md5(key)", "job": "job", "key": "key", "schedule": "key", "kind": "'tick'"},
        state="CASE mod(n, 20) WHEN 0 THEN 'waiting' ELSE 'done' END",
        **{"fired_at": f"{NOW} - n", "due_at": waits, "expires_at": f"{waits} + 3600e6"},
    )


def finish():
    """Add the jobs' rows and their failed keys, and give the planner its statistics."""
    from django_distlock.models import Failure, Job

    insert(
        Job,
        "(SELECT DISTINCT job FROM django_distlock_run) jobs",
        name="job",
        nodes="""CASE job WHEN 'job-3' THEN '["web-*"]' ELSE '[]' END::jsonb""",
        once_per=f"CASE job WHEN '{CUSTOMERS}' THEN '' ELSE '60' END",
    )
    last = """(SELECT DISTINCT ON (series) id, series, job, status, finished_at
        FROM django_distlock_run WHERE began ORDER BY series, started_at DESC) last
        WHERE status <> 'succeeded'"""
    at = "extract(epoch FROM finished_at) * 1e6"
    insert(Failure, last, id=digest("series", "''"), job="job", run_id="id", at=at)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
