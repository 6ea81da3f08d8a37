# Prometheus alert rules for the metrics of django-distlock.
#
# The label `job` is the scrape job, and stands for one Django project. The label `name` is the name
# of one of its jobs. Each node reports the whole project, so each rule merges the nodes.
groups:
  - name: django-distlock
    rules:
      # No `for`: the gauge already allows a grace period.
      - alert: DistlockJobOverdue
        expr: max by (job, name) (distlock_job_overdue) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} is overdue."
          description: It has not started in time. Run `manage.py distlock status`.

      # `for` leaves time for a deploy. With no scheduler at all, DistlockNoScheduler says it once.
      - alert: DistlockJobCannotStart
        expr: |
          max by (job, name) (distlock_job_cannot_start) == 1
          unless on (job) time() - max by (job) (distlock_scheduler_last_seen_timestamp_seconds) > 60
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No scheduler or beat can start {{ $labels.name }}."
          description: Run `manage.py distlock status` to see why.

      # No `for`: the next run of a frequent job would hide the failure. The second gauge adds a run
      # that has gone silent or lost its lock, whose key counts only once it has ended.
      - alert: DistlockJobFailed
        expr: |
          (
            max by (job, name) (distlock_job_failed_keys) > 0
            or max by (job, name) (distlock_job_last_run_failed) == 1
          )
          unless max by (job, name) (distlock_job_paused) == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }} has failed for {{ $value }} key(s)."
          description: Run `manage.py distlock status` to see why, and then `rerun` or `dismiss`.

      # `for` leaves time to start a long run's recovery, or the calls that a pause has held.
      - alert: DistlockCallsWaiting
        expr: |
          max by (job, name) (distlock_job_waiting_calls)
          and max by (job, name) (distlock_job_oldest_waiting_seconds) > 3600
          unless max by (job, name) (distlock_job_paused) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} call(s) of {{ $labels.name }} wait, the oldest for over an hour."
          description: The job's page in the admin says why each one waits.

      # One node is enough, since that node cannot take locks.
      - alert: DistlockBackendDown
        expr: count by (job, alias) (distlock_backend_up == 0)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} node(s) cannot reach the lock backend {{ $labels.alias }}."
          description: Run `manage.py distlock status` on such a node to see the error.

      - alert: DistlockBackendFallenBack
        expr: max by (job, alias) (distlock_backend_fallen_back) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The lock backend {{ $labels.alias }} has switched to its fallback."
          description: Run `manage.py distlock status` to see which nodes keep it there.

      - alert: DistlockLedgerDown
        expr: count by (job) (distlock_ledger_up == 0)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} node(s) cannot reach the ledger."
          description: Jobs may not start, and the alerts about jobs need a node that can reach it.

      # A live scheduler or beat reports every 10 s. `for` leaves time for a deploy. The gauge is
      # 0 if a job needs one and none is on record, and absent in a project that needs neither.
      - alert: DistlockNoScheduler
        expr: time() - max by (job) (distlock_scheduler_last_seen_timestamp_seconds) > 60
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No scheduler or beat is alive.
          description: Scheduled jobs do not start, and crashed runs are not recovered.

      # The first half names each project that has gone silent in the last day. The second half
      # fires if no project reports, even if none ever has.
      - alert: DistlockMetricsAbsent
        expr: |
          (
            group by (job) (last_over_time(distlock_ledger_up[1d]))
            unless group by (job) (distlock_ledger_up)
          )
          or on () absent(distlock_ledger_up)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No node gives the metrics of django-distlock.
          description: The other alerts cannot fire. Look at the targets in Prometheus for the error.
