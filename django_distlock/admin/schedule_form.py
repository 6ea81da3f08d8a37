"""A stored schedule's form. It makes the checks of `add_schedule`, each at its own field."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django import forms

from django_distlock.jobs import registry
from django_distlock.jobs.arguments import Arguments, why_it_takes_none
from django_distlock.operations import schedules


class _ArgumentsField(forms.Field):
    """Takes JSON, or a Python literal such as {'draft': True}."""

    widget = forms.Textarea({"rows": 2, "class": "vLargeTextField"})

    def prepare_value(self, value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def to_python(self, value: Any) -> Any:
        text = (value or "").strip() or "null"
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                return ast.literal_eval(text)
            raise forms.ValidationError(f"This is not JSON: {error}.") from None


class ScheduleForm(forms.ModelForm):  # type: ignore[type-arg]
    job = forms.ChoiceField(help_text="A job with its own schedule or once_per is not offered.")
    args = _ArgumentsField(required=False, help_text="A JSON list, such as [42].")
    kwargs = _ArgumentsField(required=False, help_text='A JSON object, such as {"draft": true}.')

    class Meta:
        help_texts = {
            "name": "A schedule keeps its name once it is saved.",
            "when": "A cron line (0 8 * * *), a duration (15m) or one time (2030-01-31 08:00).",
            "timezone": "Such as Europe/Paris. Left empty, it is filled in as you save.",
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(field := self.fields.get("job"), forms.ChoiceField):
            registry.autodiscover()
            jobs = registry.declared_jobs()
            choices = {name: name for name in sorted(jobs) if not why_it_takes_none(jobs[name])}
            if stored := self.instance.job:  # so that it can be switched off
                choices.setdefault(stored, f"{stored} (no longer offered)")
            field.choices = {"": "---------", **choices}

    def clean(self) -> dict[str, Any]:
        super().clean()  # which has the name checked for being unique
        data = self.cleaned_data
        if "name" in data:
            self._check("name", schedules.checked_schedule_name, data["name"])
        if self.instance.pk and not data["enabled"] and set(self.changed_data) <= {"enabled"}:
            return data  # a broken schedule can be switched off
        job = "job" in data and self._check("job", schedules.job_for, data["job"])
        if "timezone" in data:
            self._check("timezone", schedules.when_for, "1h", data["timezone"])
        if "timezone" in data and "when" in data:
            self._check("when", schedules.when_for, data["when"], data["timezone"])
        if parsed := self._check("args", Arguments.parse, data.get("args"), None):
            data["args"] = parsed.args
        if parsed := self._check("kwargs", Arguments.parse, None, data.get("kwargs")):
            data["kwargs"] = parsed.kwargs
        if job and not self.errors.keys() & {"args", "kwargs"}:
            field = "kwargs" if data["kwargs"] else "args"
            self._check(field, schedules.arguments_for, job, data["args"], data["kwargs"])
        return data

    def _check(self, field: str, check: Callable[..., Any], *values: object) -> Any:
        try:
            return check(*values)
        except (TypeError, ValueError) as error:
            return self.add_error(field, str(error))
