import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports import Packet
from tests.support.apps import failures, on
from tests.support.projects import http

TOKEN = "0123456789abcdef"
MARKUP = "<img src=x onerror=\"document.title='broken'\">"


@pytest.fixture
def page():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed: run scripts/install-servers.sh")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page()
        browser.close()


def serve(rig, *flags):
    process = rig.start("dashboard", "--port", 0, *flags)
    return process, wait_until(lambda: re.search(r"http://\S+", rig.log_of(process)))[0]


@on("sqlite", "rabbitmq")
def test_failures_are_shown_as_text_and_can_be_retried_and_removed(rig, page):
    messenger = rig.open({"work": rig.exchange({"work": ["probe.*"]})})
    messenger.dispatch_many(Probe(number, MARKUP, failures=9) for number in (1, 2, 31, 32))
    messenger.transport("work").send([Packet(b"\xff", {"type": MARKUP}, queue=rig.name("work"))])
    messenger.consume(until_empty=True)
    _, url = serve(rig)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(url)
    rows, cells = page.locator("#failed > details"), page.locator("#queues td")

    expect(rows).to_have_count(5)
    expect(cells.nth(5)).to_have_text("5")
    expect(page.locator("#topology")).to_contain_text("← probe.*")
    expect(rows.locator("strong", has_text=MARKUP)).to_have_count(1)
    first = rows.filter(has_text="probe 1 failed")
    first.locator("strong").click()
    expect(first.locator("dd").first).to_contain_text("<img src=x")
    expect(first).to_contain_text("4 attempts")

    first.get_by_role("button", name="Retry").click()
    expect(rows).to_have_count(4)
    expect(cells.nth(2)).to_have_text("1")
    expect(page.locator("#queues .chart").first).to_contain_text("peak 1")
    rows.filter(has_text="probe 2 failed").get_by_role("button", name="Remove").click()
    expect(rows).to_have_count(3)

    page.get_by_label("Error contains").fill("probe 3")
    page.get_by_role("button", name="Show").click()
    expect(rows).to_have_count(2)
    page.get_by_label("Error contains").fill("")  # Typed, and not shown, so it must not count.
    page.get_by_role("button", name="Remove all that match").click()
    expect(page.locator("#outcome")).to_have_text("Removed 2.")
    expect(rows).to_have_count(0)
    page.get_by_role("button", name="Show").click()
    expect(rows).to_have_count(1)
    page.get_by_role("button", name="Retry all that match").click()
    expect(page.locator("#failed")).to_have_text("No failed message matches.")

    assert messenger.transport("work").count(rig.name("work")).ready == 2
    assert page.locator("img").count() == 0
    assert (errors, [it for it in requests if not it.startswith(url)]) == ([], [])


def test_the_page_asks_for_the_token(rig, page):
    rig.open({"work": rig.queue("work"), "down": "redis://:s3cret@127.0.0.1:1"})
    page.goto(serve(rig, "--token", TOKEN)[1])

    for token, shown in [("wrong", "missing or wrong"), (TOKEN, "Cannot count down")]:
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Open").click()
        expect(page.get_by_text(shown)).to_be_visible()

    expect(page.locator("#queues")).to_contain_text(rig.name("work"))
    assert "s3cret" not in page.content()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--host", "0.0.0.0"], "MESSENGER_DASHBOARD_TOKEN"),
        (["--host", ""], "MESSENGER_DASHBOARD_TOKEN"),
        (["--allow-host", "queues.example"], "MESSENGER_DASHBOARD_TOKEN"),
        (["--token", "short"], "16 ASCII characters"),
    ],
)
def test_it_is_not_opened_to_others_without_a_good_token(rig, flags, reason):
    rig.open({"work": rig.queue("work")})

    finished = rig.run("dashboard", *flags)

    assert (finished.returncode, reason in finished.stderr) == (2, True)


def test_requests_from_elsewhere_change_nothing(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(1, failures=9))
    messenger.consume(until_empty=True)
    process, url = serve(rig, "--token", TOKEN, "--allow-host", "queues.example")
    good = {"Content-Type": "application/json", "Authorization": f"Bearer {TOKEN}"}

    def remove(headers, body=b'{"all": true}'):
        return http("POST", f"{url}api/failed/remove", headers=good | headers, body=body)

    assert remove({"Host": "other.example"}).status == 403
    assert remove({"Origin": "http://other.example"}).status == 403
    assert remove({"Origin": "null"}).status == 403
    assert remove({"Sec-Fetch-Site": "same-site"}).status == 403
    assert remove({"Content-Type": "text/plain"}).status == 415
    assert remove({"Authorization": "Bearer wrong"}).status == 401
    assert remove({}, b" " * 70_000).status == 413
    assert [remove({}, body).status for body in (b"{}", b"{", b'{"al": true}')] == [400] * 3
    assert len(failures(messenger)) == 1
    assert "default-src 'none'" in http("GET", url).headers["Content-Security-Policy"]
    accepted = remove({"Host": "queues.example", "Origin": "https://queues.example"})
    assert json.loads(accepted.data) == {"done": 1, "kept": {}}
    process.terminate()
    assert process.wait() == 0
