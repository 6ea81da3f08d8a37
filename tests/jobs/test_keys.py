from enum import Enum
from inspect import signature
from types import SimpleNamespace

import pytest

from django_distlock.jobs.keys import Key


def sell(event, seats=1, *, hall="main", **extras): ...


def key(template, *args, **kwargs):
    return Key(template, signature(sell))(args, kwargs)


@pytest.mark.parametrize(
    "template",
    [
        "{event}:{seats}:{hall}",
        lambda event, seats, hall: f"{event}:{seats}:{hall}",
        lambda hall, event, **rest: f"{event}:{rest['seats']}:{hall}",
        lambda e, s, hall: f"{e}:{s}:{hall}",
        lambda *args, **kwargs: f"{args[0]}:{args[1]}:{kwargs['hall']}",
    ],
)
def test_a_key_does_not_depend_on_how_arguments_are_passed(template):
    keys = {key(template, 7), key(template, 7, 1), key(template, hall="main", seats=1, event=7)}
    assert keys == {"7:1:main"}


def test_containers_render_the_same_in_any_order_and_after_json():
    assert key("{extras}", 1, a=1, b=2) == key("{extras}", 1, b=2, a=1)
    assert key("{event}", (1, {2: "x"})) == key("{event}", [1, {"2": "x"}])
    assert key("{event}", {"b", "c", "a"}) == "['a', 'b', 'c']"
    assert key("{event}", Enum("Rate", {"HALF": 0.5}, type=float).HALF) == "0.5"


def test_attributes_items_and_formats():
    assert key("{event.pk:03}/{seats[0]}/{{x}}", SimpleNamespace(pk=7), ["a"]) == "007/a/{x}"
    with pytest.raises(ValueError, match=r"cannot read \{event.pk\}"):
        key("{event.pk}", 7)


@pytest.mark.parametrize("value", [object(), [object()], {"a": sell}, iter([])])
@pytest.mark.parametrize("template", ["{event}", "{event!r}", lambda event: f"x:{event}"])
def test_a_memory_address_is_refused(template, value):
    with pytest.raises(TypeError, match="memory address"):
        key(template, value)


@pytest.mark.parametrize("template", ["{event}", lambda event: event])
def test_text_stays_text(template):
    text = "<a {seats} at 0x7f>"
    assert key(template, text) == text


def test_a_key_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="1,000 characters"):
        key("{event}", "x" * 1001)
