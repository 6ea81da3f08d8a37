"""A Procrastinate worker with the same job, and no locks."""

import sys

import procrastinate

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=sys.argv[1]))


@app.task(name="report")
def report(customer):
    pass


with app.open():
    app.schema_manager.apply_schema()
print("ready", flush=True)
app.run_worker(concurrency=8)
