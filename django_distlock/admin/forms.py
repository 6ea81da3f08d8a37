from django import forms

from django_distlock.jobs.spec import node_patterns
from django_distlock.operations.actions import LONGEST_REASON


class ReasonForm(forms.Form):
    reason = forms.CharField(max_length=LONGEST_REASON, required=False, help_text="Optional.")


class ReleaseForm(forms.Form):
    reason = forms.CharField(max_length=LONGEST_REASON, help_text="Recorded with your name.")


class PinForm(ReasonForm):
    field_order = ["nodes"]
    nodes = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 4}),
        help_text="Names or patterns such as web-*, one to a line. Leave it empty to unpin.",
    )

    def clean_nodes(self) -> tuple[str, ...]:
        try:
            return node_patterns(self.cleaned_data["nodes"])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error
