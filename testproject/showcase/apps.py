from django.apps import AppConfig


class ShowcaseConfig(AppConfig):
    name = "showcase"

    def ready(self) -> None:
        from . import breakpoints

        breakpoints.connect()
