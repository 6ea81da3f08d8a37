import sys
import time

from django.core.management.base import BaseCommand

from django_distlock import current_lease
from tests.support.app.models import Counter


class Command(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("--name", default="n")
        parser.add_argument("--by", type=int, default=1)
        parser.add_argument("--exit", type=int, default=0)
        parser.add_argument("--until-lost", action="store_true")

    def handle(self, name, by, until_lost, **options):
        Counter.write(Counter.read(name) + by, name)
        self.stdout.write(f"{name} is {Counter.read(name)}")
        while until_lost and not current_lease().lost:
            time.sleep(0.02)
        if options["exit"]:
            sys.exit(options["exit"])
