"""The admin in headless Chromium."""

import json
import os

import pytest
from django.contrib.auth import get_user_model
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.test.testcases import LiveServerThread

from tests.support.servers import HOST, NOT_INSTALLED, PASSWORD, find_program, is_installed
from tests.support.waiting import TIMEOUT, wait_until

from .pages import APP, HTML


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
    assert f"web-7 {holder.pid}" in row.text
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
