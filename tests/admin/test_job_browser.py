"""Each action on a job, in headless Chromium."""

import pytest

from django_distlock.models import Event

from . import scene
from .pages import job_url
from .test_browser import OUT_OF_VIEW, browser, origin, screenshot, show  # noqa: F401
from .test_failures import failing

# Each action's link and its form's button, and what the page then says.
STEPS = [
    ("Run again", "Run again", "is requested again"),
    ("Cancel", "Cancel the call", "Cancelled 1 waiting call"),
    ("Run all again", "Run all again", "Requested again: 1 failed key"),
    ("Run now", "Run now", "is requested"),
    ("Cancel all", "Cancel all waiting calls", "Cancelled 2 waiting calls"),
]


@pytest.mark.stores("sqlite")
def test_each_action_on_a_laptop_and_a_phone(origin, browser, operator):  # noqa: F811
    cookie = {"name": "sessionid", "value": operator().cookies["sessionid"].value, "url": origin}
    browser.execute_cdp_cmd("Network.setCookie", cookie)
    for width, scheme, dismiss in ((1280, "light", "Dismiss"), (390, "dark", "Dismiss all")):
        name = f"shop.jobs.report_{width}"
        _job = failing(name, ())
        scene.add_scheduler("node-1", jobs=[name])
        show(browser, width, scheme)
        browser.get(origin + job_url(name))
        for link, button, says in (*STEPS, (dismiss, dismiss, "Dismissed 1 failure")):
            browser.find_element("link text", link).click()
            send = browser.find_element("xpath", f"//input[@value='{button}']")
            screenshot(browser, f"{link}-{width}")
            assert browser.execute_script(OUT_OF_VIEW) == []
            send.click()
            assert says in browser.find_element("class name", "messagelist").text
            assert browser.execute_script(OUT_OF_VIEW) == []
        assert Event.objects.filter(subject=name).count() == len(STEPS) + 1
