"""The admin in headless Chromium.

With SCREENSHOTS=folder, the walk leaves a picture of each page there. The first, readme.png, is
for docs/images/jobs.png.
"""

import json
import os
from base64 import b64decode
from pathlib import Path

import pytest
from django.contrib.auth import get_user_model
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.test.testcases import LiveServerThread

from django_distlock import Lock, single_instance
from django_distlock.models import Event, Job, Schedule
from tests.support.servers import HOST, NOT_INSTALLED, PASSWORD, find_program, is_installed
from tests.support.waiting import TIMEOUT, wait_until

from . import scene
from .pages import APP, EVENTS, HTML, JOBS, LOCKS, RUNS, SCHEDULES, job_url, links

# Text that is cut off, or that lies beyond the edge of the window or of a box that scrolls.
OUT_OF_VIEW = """
const found = [], range = document.createRange(), page = document.documentElement;
if (page.scrollWidth > page.clientWidth) found.push("the page scrolls sideways");
const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
while (texts.nextNode()) {
  range.selectNodeContents(texts.currentNode);
  const text = range.getBoundingClientRect();
  if (!text.width || texts.currentNode.parentElement.closest(".visually-hidden")) continue;
  let box = texts.currentNode.parentElement, right = page.clientWidth;
  for (; box; box = box.parentElement) {
    if (box.matches("td, th") || getComputedStyle(box).overflowX != "visible")
      right = Math.min(right, box.getBoundingClientRect().right);
  }
  if (text.left < 0 || text.right > right + 1) found.push(texts.currentNode.data.slice(0, 40));
}
return found;
"""


class Chromium:
    programs = ("chromium", "chromedriver")
    files = ()
    driver = "selenium"
    packages = "chromium chromium-driver"


@pytest.fixture
def browser(tmp_path, monkeypatch):
    if not is_installed(Chromium):
        pytest.skip(f"Chromium {NOT_INSTALLED} sudo apt-get install {Chromium.packages}")
    from selenium import webdriver

    monkeypatch.setenv("no_proxy", "*")
    options = webdriver.ChromeOptions()
    # With both paths given, Selenium downloads nothing.
    options.binary_location = find_program("chromium")
    service = webdriver.ChromeService(find_program("chromedriver"))
    options.add_argument("--headless")
    options.add_argument("--hide-scrollbars")
    options.add_argument("--window-size=1280,900")
    options.add_argument(f"--user-data-dir={tmp_path / 'chromium'}")
    options.add_argument("--disable-dev-shm-usage")
    options.add_argument("--disable-background-networking")
    options.add_argument("--no-proxy-server")
    options.add_argument(f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium's sandbox refuses root.
    options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    with webdriver.Chrome(options, service) as browser:
        browser.implicitly_wait(TIMEOUT)
        yield browser


@pytest.fixture
def origin(admin_site):
    server = LiveServerThread(HOST, StaticFilesHandler)
    server.daemon = True
    server.start()
    server.is_ready.wait()
    assert server.error is None
    yield f"http://{HOST}:{server.port}"
    server.terminate()


def network_log(browser):
    """What the admin's pages asked for, reachable or not, and the status of each answer."""
    asked, statuses = set(), {}
    for entry in browser.get_log("performance"):
        message = json.loads(entry["message"])["message"]
        event, details = message["method"], message["params"]
        # Chromium's own start page is in the log too.
        if event == "Network.requestWillBeSent" and not details["documentURL"].startswith("chrome"):
            asked.add(details["request"]["url"])
        elif event == "Network.responseReceived":
            statuses[details["response"]["url"]] = details["response"]["status"]
    return asked, statuses


@pytest.mark.stores("sqlite")
def test_an_operator_frees_a_held_lock(origin, browser, node):
    get_user_model().objects.create_superuser("operator", password=PASSWORD)
    holder = node("web-7", lease=6)
    lease = holder.acquire("nightly-export")

    def find(xpath):
        return browser.find_element("xpath", xpath)

    def open_page(label):
        find(f"//th/a[.='{label}']").click()
        find(f"//tr[contains(@class, 'current-model')]//a[.='{label}']")

    browser.get(origin + APP)
    find("//input[@name='username']").send_keys("operator")
    find("//input[@name='password']").send_keys(f"{PASSWORD}\n")
    open_page("Live locks")
    row = find("//*[@id='result_list']//tr[contains(., 'nightly-export')]")
    assert f"web-7 (pid {holder.pid})" in row.text
    row.find_element("link text", "Force release").click()
    find("//*[@name='reason']").send_keys(f"stuck {HTML}")
    assert not lease.lost
    find("//input[@value='Force release']").click()

    assert "Revoked the claim of web-7" in find("//*[@class='messagelist']").text
    wait_until(lambda: lease.lost)
    open_page("Events")
    event = find("//*[@id='result_list']/tbody/tr").text
    assert all(fact in event for fact in ("nightly-export", "operator", f"stuck {HTML}")), event

    open_page("Jobs")
    open_page("Runs")
    asked, statuses = network_log(browser)
    assert {url for url in asked if not url.startswith((f"{origin}/", "data:"))} == set()
    assert statuses[f"{origin}/static/django_distlock/admin.css"] in (200, 304)
    assert [url for url in asked if "/static/" in url and statuses.get(url, 0) >= 400] == []


@single_instance(name="shop.jobs.export_orders", key=scene.LONG_KEY)
def export_orders(started, finish):
    started.set()
    wait_until(finish.is_set, 600)  # longer than any walk through the pages


def wait_for(name):
    Lock(name, wait=600).acquire()


def show(browser, width, scheme):
    size = {"width": width, "height": 850, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def screenshot(browser, name):
    if folder := os.environ.get("SCREENSHOTS"):
        size = browser.execute_cdp_cmd("Page.getLayoutMetrics", {})["cssContentSize"]
        clip = size | {"height": min(size["height"], 1900), "scale": 1}
        options = {"captureBeyondViewport": True, "clip": clip}
        picture = browser.execute_cdp_cmd("Page.captureScreenshot", options)["data"]
        Path(folder, f"{name}.png").write_bytes(b64decode(picture))


def walk(browser, origin, pages, suffix=""):
    """Open each page in each size and theme. Return what is missing or out of view."""
    faults = {}
    for name, (url, *wanted) in pages.items():
        browser.get(origin + url)
        colours = set()
        for width, scheme in ((1280, "light"), (1280, "dark"), (390, "dark"), (390, "light")):
            show(browser, width, scheme)
            view = f"{name}{suffix}-{width}-{scheme}"
            screenshot(browser, view)
            shown, colour = browser.execute_script(
                "const main = document.querySelector('main');"
                "return [main.innerText, getComputedStyle(main).color]"
            )
            colours.add(colour)
            missing = [f"no {each!r}" for each in wanted if each not in shown]
            faults[view] = missing + browser.execute_script(OUT_OF_VIEW)
        assert len(colours) == 2
    return {view: found for view, found in faults.items() if found}


@pytest.mark.stores("redis")
def test_every_page_fits_a_laptop_and_a_phone(origin, browser, operator, store, node, flag):
    client = operator()
    get_user_model().objects.update(username="on-call")
    cookie = {"name": "sessionid", "value": client.cookies["sessionid"].value, "url": origin}
    browser.execute_cdp_cmd("Network.setCookie", cookie)
    scene.bad_night()
    show(browser, 1280, "light")
    browser.get(origin + JOBS)
    screenshot(browser, "readme")

    run, started = scene.long_names(), flag()
    node(scene.LONG_NODE, lease=600).start(export_orders, started, flag())
    started.wait()
    node("node-2").start(wait_for, scene.LONG_KEY)
    wait_until(lambda: "node-2 (pid" in client.get(LOCKS).text)
    [release] = links(client.get(LOCKS), "Force release")
    event, job = Event.objects.latest("pk"), Job.objects.get(name=scene.LONG_JOB)
    job_of_schedules = single_instance(name=f"{scene.LONG_JOB}_for")(lambda customer: None)
    for name, zone in (("report:42", "Asia/Tokyo"), (scene.LONG_NODE * 3, "America/New_York")):
        values = {"when": "0 8 * * 1-5", "timezone": zone, "args": [42]}
        stored = Schedule.objects.create(name=name, job=job_of_schedules, **values)
    Schedule.objects.create(name="trial:7", job=job_of_schedules, **values)
    Schedule.objects.filter(name="trial:7").update(job="shop.jobs.end_trial")
    pages = {
        "schedules": (SCHEDULES, "report:42", "08:00:00 JST", "No longer fits"),
        "schedule": (f"{SCHEDULES}{stored.pk}/change/", "Next times", "08:00:00 E"),
        "jobs": (JOBS, scene.LONG_JOB, "failed", "KeyError", "Resume", "Unpin", "on-call"),
        "runs": (RUNS, scene.LONG_JOB, scene.LONG_NODE, "failed", "KeyError"),
        "locks": (LOCKS, scene.LONG_NODE, "node-2 (pid", "Force release"),
        "job": (job_url(scene.INVOICES), "0 3 * * *", "Run now", "Started again on node-2"),
        "long-job": (job_url(scene.LONG_JOB), scene.LONG_JOB, "Resume", "Unpin", "KeyError"),
        "run": (f"{RUNS}{run.pk}/change/", scene.LONG_KEY, "failed"),
        "events": (EVENTS, "on-call", "The supplier's API is down"),
        "event": (f"{EVENTS}{event.pk}/change/", scene.LONG_JOB),
        "pin": (f"{JOBS}{job.pk}/pin/", scene.LONG_NODE, "node-3"),
        "release": (release, scene.LONG_KEY, scene.LONG_NODE),
    }
    assert walk(browser, origin, pages) == {}

    store.server.kill()
    pages["job"] = (job_url("shop.jobs.export_orders"),)
    down = {
        name: (pages[name][0], "The lock backend 'default' is down.", *says)
        for name, *says in [("jobs",), ("job",), ("runs",), ("locks", "unknown")]
    }
    assert walk(browser, origin, down, "-down") == {}
