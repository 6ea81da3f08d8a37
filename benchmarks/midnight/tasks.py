import time

from django.conf import settings

from django_distlock import current_run, single_instance

from . import IMPORT_TIME, note_start

time.sleep(IMPORT_TIME)

for number in range(settings.BENCH_JOBS):

    @single_instance(name=f"job-{number}", schedule=settings.BENCH_SCHEDULE, recover=2)
    def job():
        note_start(current_run().tick.timestamp())
