"""A Procrastinate worker with the same jobs. Functions that are not async run on its threads."""

import sys

import procrastinate

from . import JOBS, PERIOD, note_start

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=sys.argv[1]))

for number in range(JOBS):

    @app.periodic(cron=f"* * * * * {PERIOD // 2}-59/{PERIOD}")  # the last field is the seconds
    @app.task(name=f"job-{number}", retry=2)
    def job(timestamp):
        note_start(timestamp)


with app.open():
    app.schema_manager.apply_schema()
app.run_worker(concurrency=8)
