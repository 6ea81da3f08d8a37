"""Each kind of queue. Settings import this, so it needs no Django."""

from kombu import Exchange, Queue
from kombu.common import Broadcast


def routing(broker):
    """Settings. Worker "a" reads `main` and `left`, "b" `heavy`, `direct` and `right`."""
    arguments = {"x-queue-type": "quorum"} if broker == "quorum" else {}
    topics, plain = Exchange(f"{broker}-topics", "topic"), Exchange(f"{broker}-plain", "direct")

    def queue(name, exchange, key):
        return Queue(f"{broker}-{name}", exchange, key, queue_arguments=dict(arguments))

    return {
        "task_default_queue": f"{broker}-main",
        "task_routes": {"*.routed": {"queue": f"{broker}-main", "priority": 3}},
        "task_queues": [
            queue("main", topics, f"{broker}-main"),
            queue("heavy", topics, f"{broker}-heavy.#"),
            queue("direct", plain, "straight"),
            queue("left", topics, f"{broker}-both"),
            queue("right", topics, f"{broker}-both"),
            # Celery 5.5 would give it the default key, and so each delayed message of `main`.
            Broadcast(f"{broker}-all", routing_key="all"),
        ],
    }
