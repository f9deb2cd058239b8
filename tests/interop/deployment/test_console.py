"""The console in headless Chromium."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness.process import output_of
from harness.waiting import PATIENCE_SECONDS, await_true
from machine import MILLRACE, fetch
from playwright.sync_api import expect, sync_playwright

CONSOLE = "http://127.0.0.1:7600"
MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # A name that ends on loopback, and that the browser takes for another host's.
        another_host = "--host-resolver-rules=MAP console.test 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[another_host]
        )


@pytest.fixture
def page(browser):
    """Fails its test if a script does, or if the page asks for anything from elsewhere."""
    context = browser.new_context(
        viewport={"width": 1280, "height": 800}, timezone_id="UTC", ignore_https_errors=True
    )
    page, faults = context.new_page(), []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda it: "Content Security Policy" in it.text and faults.append(it.text))
    page.on(
        "request",
        lambda it: re.match(r"https?://(127.0.0.1|localhost):", it.url) or faults.append(it.url),
    )
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def dev(spawn, tmp_path):
    """The process id of each of its nodes."""
    dev = spawn("dev", MILLRACE, "dev", "--dir", tmp_path / "data")
    dev.await_output("Ctrl-C stops")
    yield [int(pid) for pid in re.findall(r"pid (\d+)", "\n".join(dev.lines()))]
    dev.stop(signal.SIGINT)


def keep(page, name: str) -> None:
    if folder := os.environ.get("SCREENSHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            expect(page.locator("html")).to_have_attribute("data-theme", scheme)
            page.screenshot(path=Path(folder) / f"{name}-{scheme}.png")


def tab(page, name: str) -> None:
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def sees(page, words: str) -> None:
    expect(page.locator("main")).to_contain_text(words)


def millrace(line: str, *more: object, stdin: str = "") -> str:
    return output_of(MILLRACE, *line.split(), *more, stdin=stdin)


def test_a_topic_is_made_and_a_key_of_markup_is_shown_as_text(dev, page):
    page.goto(CONSOLE)
    for name, words in [
        ("Overview", "Healthy"),
        ("Partitions", "No partitions yet"),
        ("Groups", "No groups yet"),
        ("Transactions", "No open transactions"),
        ("Topics", "No topics yet"),
    ]:
        tab(page, name)
        sees(page, words)
        keep(page, f"empty-{name.lower()}")
    page.get_by_role("button", name="New topic").click()
    page.get_by_label("Name").fill("<b>")
    page.get_by_role("button", name="Create").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text('"<b>"')
    keep(page, "new-topic")
    page.get_by_label("Name").fill("mail")
    page.get_by_label("Partitions").fill("2")
    page.get_by_label("Retention").fill("2")
    page.get_by_role("button", name="Create").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("needs a unit")
    page.get_by_label("Retention").fill("2d")
    page.get_by_label("Cleanup").select_option("compact")
    page.get_by_role("button", name="Create").click()
    sees(page, "172800000")
    sees(page, "compact,delete")
    keep(page, "empty-topic")

    page.get_by_role("link", name="Browse records").click()
    sees(page, "This partition is empty")
    keep(page, "empty-records")
    page.get_by_role("button", name="Send a record").click()
    page.get_by_label("Key").fill("<script>")
    page.get_by_label("Value").fill(MARKUP)
    page.get_by_role("button", name="Send", exact=True).click()
    expect(page.locator("summary code")).to_have_text(["<script>", MARKUP])
    page.locator("summary").click()
    expect(page.locator("pre")).to_have_text(["<script>", MARKUP])
    assert json.loads(millrace("consume mail --until-end --json"))["key"] == "<script>"

    millrace("consume mail --until-end --group", MARKUP)
    tab(page, "Groups")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_contain_text(MARKUP)
    sees(page, "It has read everything")
    keep(page, "empty-group")
    expect(page.locator("main script, main img")).to_have_count(0)


def test_records_are_found_by_offset_and_time_followed_and_shown_as_json_and_hex(dev, page):
    millrace("topic create orders --partitions 2")
    order = '{{"order":{},"customer":12345678901234567891,"items":[{{"sku":"a"}}],"paid":true}}'
    records = [
        {"key": f"order-{n}", "value": order.format(n), "timestamp": 1767225600000 + n * 60_000}
        for n in range(300)
    ]
    records[131] |= {
        "value": None,
        "value_base64": "AAH/QUI=",
        "headers": [{"key": "trace", "value": "abc"}],
    }
    millrace(
        "produce orders --partition 1 --format jsonl", stdin="\n".join(map(json.dumps, records))
    )
    page.goto(f"{CONSOLE}/#/records?name=orders")
    rows = page.locator("summary:visible")
    expect(rows.last).to_contain_text("order-299")

    page.get_by_label("From").select_option("time")
    page.get_by_label("Time", exact=True).fill("2026-01-01T01:00")
    page.get_by_role("button", name="Seek").click()
    expect(rows.first).to_contain_text("order-60")
    page.get_by_role("link", name="Later").click()
    expect(rows.first).to_contain_text("order-110")
    page.get_by_role("link", name="Earlier").click()
    expect(rows.first).to_contain_text("order-60")
    page.get_by_label("From").select_option("offset")
    page.get_by_label("Offset", exact=True).fill("130")
    page.get_by_role("button", name="Seek").click()
    expect(rows.first).to_contain_text("order-130")
    rows.nth(0).click()
    expect(page.locator("pre .literal")).to_have_text(["130", "12345678901234567891", "true"])
    keep(page, "records")
    rows.nth(1).click()
    expect(page.locator("pre").last).to_have_text(re.compile(r"0000\s+00 01 ff 41 42\s+···AB"))
    page.get_by_label("Filter these records").fill("ORDER-177")
    expect(rows).to_have_count(1)

    page.get_by_role("link", name="Live tail").click()
    expect(rows.first).to_contain_text("order-299")
    millrace("produce orders --partition 1", stdin="just now\n")
    expect(rows.first).to_contain_text("just now")


def test_a_wide_topic_a_group_that_is_behind_and_a_killed_node_are_seen(dev, page, spawn):
    millrace("topic create wide --partitions 1000 --timeout 90s")
    millrace("topic create mail --partitions 6")
    millrace("group reset billing --topic wide --to start --yes")
    millrace("group reset sender --topic mail --to start --yes")
    millrace("produce wide --partition 7", stdin="late\n" * 1234)
    spawn("member", MILLRACE, "consume", "mail", "--group", "sender", "--client-id", "worker-1")
    page.goto(f"{CONSOLE}/#/groups")
    expect(page.get_by_role("row", name="billing")).to_contain_text("1,234")
    keep(page, "groups")
    page.get_by_role("link", name="billing").click()
    sees(page, "No consumer is running")
    expect(page.get_by_role("row", name=re.compile(r"^wide-7 "))).to_contain_text("1,234")
    expect(page.locator("figcaption")).to_contain_text("1.23K")
    keep(page, "group")
    page.goto(f"{CONSOLE}/#/group?name=sender")
    expect(page.get_by_role("row", name="mail-5")).to_contain_text("worker-1")
    tab(page, "Overview")

    def shows_writes() -> bool:
        millrace("produce mail", stdin="now\n" * 100)
        return re.search(r"Records a second\s*[1-9]", page.locator("main").inner_text())

    await_true("the throughput to show", shows_writes)
    sees(page, "3 of 3")
    keep(page, "overview")
    tab(page, "Partitions")
    expect(page.locator("a.leader")).to_have_count(1006)
    expect(page.locator("a.follower")).to_have_count(2012)
    keep(page, "partitions")

    os.kill(dev[2], signal.SIGKILL)
    expect(page.locator("td:nth-child(4) a.lagging")).to_have_count(1006)
    keep(page, "partitions-down")
    tab(page, "Overview")
    expect(page.get_by_role("region", name="Node 3")).to_contain_text("Down")
    sees(page, "node 3 is down")
    keep(page, "overview-down")
    tab(page, "Topics")
    expect(page.get_by_role("row", name="wide")).to_contain_text("1,000 out of sync")
    keep(page, "topics")
    page.get_by_role("link", name="wide").click()
    sees(page, "Partition 999")
    keep(page, "topic")
    os.kill(dev[0], signal.SIGKILL)
    expect(page.get_by_role("alert")).to_contain_text("This node does not answer")


def open_transaction(partition: int) -> None:
    """Leaves one open in a partition of `mail`."""

    def call(method: str, **request: object) -> dict:
        target = ["127.0.0.1:7400", f"millrace.v1.{method}"]
        return json.loads(output_of("grpcurl", "-plaintext", "-d", json.dumps(request), *target))

    holder = call("TransactionService/InitProducer", transactional_id=MARKUP)
    write = {"topic": "mail", "partition": partition, "records": [{}]}
    call("RecordService/Produce", transactional_id=MARKUP, **write, **holder)


def test_an_open_transaction_is_shown_with_what_it_holds_up(dev, page):
    millrace("topic create mail --partitions 1")
    open_transaction(0)
    millrace("produce mail", stdin="behind it\n" * 41)
    page.goto(f"{CONSOLE}/#/transactions")
    expect(page.get_by_role("row", name="mail")).to_contain_text("Open")
    keep(page, "transactions")
    page.get_by_role("link", name=MARKUP).click()
    cells = page.get_by_role("row", name="mail-0").get_by_role("cell")
    expect(cells).to_have_text(["mail-0", "0", "42", "42"])
    keep(page, "transaction")
    millrace("transaction abort --yes", MARKUP)
    expect(page.locator("h1")).to_contain_text("Aborted")


def test_draining_partitions_are_shown_and_what_a_group_waits_for(dev, page, spawn):
    millrace("topic create mail --partitions 2")
    open_transaction(1)
    millrace("topic resize mail --partitions 1 --yes")
    millrace("produce mail", stdin="after\n")
    spawn("member", MILLRACE, "consume", "mail", "--group", "mailers")
    page.goto(f"{CONSOLE}/#/topics")
    expect(page.get_by_role("row", name="mail")).to_contain_text("1 + 1 draining")
    page.get_by_role("link", name="mail").click()
    expect(page.get_by_role("row", name="Partition 1")).to_contain_text("Draining")
    expect(page.get_by_role("row", name="Partition 0")).not_to_contain_text("Draining")
    keep(page, "draining")
    page.goto(f"{CONSOLE}/#/group?name=mailers")
    expect(page.locator(".problems")).to_contain_text("Partition mail-0 is waiting for mail-1")
    keep(page, "waiting")


def test_another_site_can_neither_call_nor_frame_it(dev, page, spawn, tmp_path):
    (tmp_path / "index.html").write_text(f'<iframe src="{CONSOLE}"></iframe>')
    spawn(
        "site", "python3", "-m", "http.server", "--bind", "127.0.0.1", "--directory", tmp_path, 8000
    )
    await_true("the other site", lambda: fetch("http://127.0.0.1:8000"))
    other = page.context.new_page()
    other.goto("http://localhost:8000")
    expect(other.frame_locator("iframe").locator(".brand")).to_have_count(0)
    attempts = """async (url) => {
        const post = (more) => fetch(url, {method: "POST", body: '{"name": "planted"}', ...more});
        const headers = {"content-type": "application/json"};
        const tries = [fetch(url), post({headers}), post({mode: "no-cors"})];
        return (await Promise.allSettled(tries)).map((it) => it.value?.type ?? "refused");
    }"""
    assert other.evaluate(attempts, f"{CONSOLE}/api/topics") == ["refused", "refused", "opaque"]
    assert json.loads(millrace("topic list --json")) == []


def test_a_locked_node_asks_for_a_login_and_shows_a_user_only_its_own(page, spawn, tmp_path):
    millrace("tls create 1=localhost --dir", tmp_path)
    password = tmp_path / "password"
    password.write_text("correct horse é")
    files = {
        "tls.cert": "node-1.pem",
        "tls.key": "node-1-key.pem",
        "tls.ca": "ca.pem",
        "auth.admin.password": "password",
    }
    settings = [f"--set={name}.file={tmp_path / file}" for name, file in files.items()]
    spawn("node", MILLRACE, "serve", "--data-dir", tmp_path / "data", *settings)
    admin = ["--tls-ca", tmp_path / "ca.pem", "--user", "admin", "--password-file", password]
    for line in (
        "topic create mail",
        "topic create pay",
        "user create ann",
        "acl grant ann read --topic mail",
    ):
        millrace(line, *admin, stdin=password.read_text())

    page.goto("https://127.0.0.1:7600/#/topics")
    page.get_by_label("User").fill("ann")
    page.get_by_label("Password").fill("a wrong guess")
    page.get_by_role("button", name="Log in").click()
    sees(page, "the user or the password is wrong")
    keep(page, "login")
    page.get_by_label("Password").fill(password.read_text())
    page.get_by_role("button", name="Log in").click()
    expect(page.locator("td:first-child")).to_have_text(["mail"])
    page.reload()
    expect(page.locator("td:first-child")).to_have_text(["mail"])
    assert "horse" not in page.evaluate(
        "JSON.stringify([sessionStorage, localStorage, document.cookie])"
    )
    ticket = page.evaluate("sessionStorage.getItem('millrace-ticket')")

    def status_with_ticket() -> int:
        script = "it => fetch('api/topics', {headers: {authorization: it}}).then((r) => r.status)"
        return page.evaluate(script, f"Bearer {ticket}")

    assert status_with_ticket() == 200
    page.get_by_role("button", name="Log out").click()
    sees(page, "Log in to this cluster")
    assert status_with_ticket() == 401
    page.get_by_label("User").fill("ann")
    page.get_by_label("Password").fill(password.read_text())
    page.get_by_role("button", name="Log in").click()
    tab(page, "Overview")
    expect(page.get_by_role("alert")).to_contain_text("lacks the right to describe the cluster")
    millrace("user delete ann --yes", *admin)
    sees(page, "Log in to this cluster")


def test_a_page_without_tls_sends_a_password_only_with_consent(page, spawn, tmp_path):
    password = tmp_path / "password"
    password.write_text("correct horse")
    setting = f"--set=auth.admin.password.file={password}"
    spawn("node", MILLRACE, "serve", "--data-dir", tmp_path / "data", setting)
    await_true("the node", lambda: fetch(f"{CONSOLE}/readyz"))
    other, sent = page.context.new_page(), []
    other.on("request", lambda it: sent.append(it.headers.get("authorization")))
    other.goto("http://console.test:7600/#/topics")
    other.get_by_label("User").fill("admin")
    other.get_by_label("Password").fill(password.read_text())
    other.get_by_role("button", name="Log in").click()
    expect(other.get_by_label("in the clear")).to_be_focused()
    assert not any(sent)
    other.get_by_label("in the clear").check()
    other.get_by_role("button", name="Log in").click()
    sees(other, "No topics yet")
