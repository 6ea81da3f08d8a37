import time

from django_distlock import current_run, single_instance


@single_instance(name="report", key="report:{customer}", on_busy="requeue", recover=1)
def report(customer):
    pass


@single_instance(name="clock", schedule="1s")
def clock():
    with open("lateness", "a") as file:
        file.write(f"{time.time() - current_run().tick.timestamp()}\n")
