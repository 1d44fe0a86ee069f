"""The page and the notebook's view, in a real Chromium and a real Firefox."""

import re
import shutil
import time
from dataclasses import replace
from functools import partial

import pytest
from pictures import data_url, picture
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait
from support import TOOLS

from codemode import History, Limits, Tool, ToolError, sync, tool
from codemode.history import to_html

HOSTILE = (
    "\"'></pre></code></i></summary></details></title></style></noscript>--><script>alert()</script>"
    "<img src=x onerror=alert()><a href=javascript:alert()>$x$</a>&lt;<plaintext><!--\u202e\0"
)
AS_SHOWN = HOSTILE.replace("\u202e", "\\u202e").replace("\0", "\\x00")
OURS = "html head meta title style body main section header h1 h2 h3 dl dt dd div pre code mark b i"
OURS += " span p time details summary"
HEADED = ":is(h3, dt):has(+ :is(pre, dd))", ":is(h3, dt) + :is(pre, dd)"


def program(*commands):
    found = next(filter(None, map(shutil.which, commands)), None)
    return found or pytest.skip(f"needs the command {commands[0]}")


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser")
    for flag in "--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND":
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox", "firefox-esr")
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    return webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver")))


@pytest.fixture(scope="module", params=[chromium, firefox])
def browser(request):
    """It can look up no name, and each command raises if a script has called `alert`."""
    with request.param() as driver:
        yield driver


class Page:
    def __init__(self, driver):
        self.driver, self.evaluate = driver, driver.execute_script

    def all(self, css):
        return self.driver.find_elements("css selector", css)

    def texts(self, css):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.evaluate(script, css)

    def under(self, label, within):
        """The texts that follow each heading with this label."""
        pairs = zip(*(self.texts(f"{within} {css}") for css in HEADED), strict=True)
        return [text for heading, text in pairs if label in heading]


@pytest.fixture
def show(browser, tmp_path):
    def load(html, *, has_policy=True, frame=None):
        """With no policy, escaping alone has to keep it harmless. A frame sets its surroundings."""
        if not has_policy:
            html = re.sub('<meta http-equiv="Content-Security-Policy"[^>]*>', "", html)
        (path := tmp_path / "page.html").write_text(html, encoding="utf-8")
        if frame:
            (path := tmp_path / "frame.html").write_text(f"<iframe src=page.html {frame}></iframe>")
        browser.get(path.as_uri())
        if frame:
            browser.switch_to.frame(0)
        return Page(browser)

    yield load
    assert not Page(browser).all("[href], [src]:not([src^='data:'])")
    assert not re.search(r"url\(|@import", "".join(Page(browser).texts("style")))


@tool(approval=True)
def refund(note: str) -> str:
    return note


def raises(arguments, ctx):
    raise type(HOSTILE[:-1], (Exception,), {})(HOSTILE)


def refuses(arguments, ctx):
    raise ToolError(HOSTILE)


def hostile_session(history=True):
    """Its records, and its results."""
    tools = [*TOOLS, refund, *(Tool(f.__name__, "", {}, f) for f in (raises, refuses))]
    source = f"""const h = await tools.echo({{value: load("h")}}); // {HOSTILE[:-1]}
        text(h); notify(h); await tools.echo({{value: {{[h]: [h]}}}});
        await Promise.allSettled([tools[h]({{}}), tools.raises({{}}), tools.refuses({{}})]);
        await Promise.allSettled([1, 2].map(() => tools.refund({{note: h}})));
        throw new Error(h); // {HOSTILE[:-1]}"""
    with sync.Runtime(tools, history=history) as runtime:
        session = runtime.session(HOSTILE)
        runtime.session("other").call(HOSTILE, {HOSTILE: HOSTILE}, call_id=HOSTILE)
        session.exec(f"store('h', String.fromCodePoint(...{list(map(ord, HOSTILE))}))")
        paused = session.exec(source, call_id=HOSTILE)
        one, two = (approval.id for approval in paused.approvals)
        edit = {one: {"note": f"edited {HOSTILE}"}}
        ended = session.resume(paused.cell_id, edit=edit, deny={two: HOSTILE}, by=HOSTILE)
        return runtime.history(), [paused, ended]


@pytest.fixture(scope="module")
def hostile():
    return hostile_session()


def markup_of(page):
    return page.evaluate("""
        const all = [...document.querySelectorAll("*")];
        return [all.map((e) => e.localName), all.flatMap((e) => e.getAttributeNames())];""")


def test_hostile_text_in_every_field_stays_text(hostile, show):
    html = to_html(hostile[0], title=HOSTILE)
    page = show(html, has_policy=False, frame="width=400 height=9000")
    tags, attributes = markup_of(page)
    assert set(tags) <= set(OURS.split()) and not [a for a in attributes if a.startswith("on")]
    assert page.texts("title, h1") == [AS_SHOWN] * 2
    page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    cell = "section:last-of-type"
    assert page.texts(f"{cell} mark")[0].endswith(AS_SHOWN.removesuffix("\\x00"))
    for css in f"{cell} dd", "h2", f"{cell} .decision summary":
        assert AS_SHOWN in page.texts(css)[0]
    for label in "Result", "Output", "Reason", "The cell was told", "Traceback", "Raised", "Error":
        assert any(AS_SHOWN in block for block in page.under(label, cell)), label
    assert page.evaluate("return document.documentElement.scrollWidth") <= 400


def test_a_notebook_shows_results_and_records_and_keeps_its_own_style(hostile, show):
    records, (paused, ended) = hostile
    views = "".join(each._repr_html_() for each in (paused, ended, records[-1]))
    page = show(f'<meta charset="utf-8"><pre id="own">a notebook</pre>{views}')
    assert set(markup_of(page)[0]) <= set(OURS.split())
    assert page.texts(".badge") == ["paused", "failed", "failed"]
    assert page.texts(".pause")[0] == "Paused: 2 calls await approval"
    assert len(page.all("mark")) == 2
    assert page.evaluate("return getComputedStyle(window.own).padding") == "0px"


def test_the_keyboard_opens_a_call(hostile, show):
    page = show(to_html(hostile[0][-1:]))
    result = page.all(".call pre")[1]
    assert not result.is_displayed()
    # The source, which scrolls, and then the first call.
    webdriver.ActionChains(page.driver).send_keys(Keys.TAB, Keys.TAB, Keys.ENTER).perform()
    assert result.is_displayed() and page.texts(".call pre")[1] == AS_SHOWN
    assert page.evaluate("return getComputedStyle(document.activeElement).outlineStyle") == "solid"


def luminance(colour):
    shares = (int(part) / 255 for part in re.findall(r"\d+", colour))
    red, green, blue = (s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_of_wcag_aa(hostile, show, scheme):
    page = show(to_html(hostile[0]), frame=f"style='color-scheme: {scheme}'")
    pairs = page.evaluate("""
        const behind = (e, own = getComputedStyle(e).backgroundColor) =>
            own.startsWith("rgba") ? behind(e.parentElement) : own;
        return [...document.querySelectorAll("main *")].filter((e) => e.textContent)
            .map((e) => [getComputedStyle(e).color, behind(e)]);""")
    for ink, paper in {(luminance(ink), luminance(paper)) for ink, paper in pairs}:
        assert (ink > paper) == (scheme == "dark")
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5


def with_calls(record, count):
    """Its last call is one that failed, with hostile text."""
    calls = [
        replace(record.calls[0], id=str(n), input={"n": n}, output=n) for n in range(count - 1)
    ]
    return replace(record, runs=[replace(record.runs[0], calls=[*calls, record.calls[4]])])


@pytest.mark.parametrize(("cells", "calls"), [(1, 10_000), (50, 50)])
def test_a_long_page_builds_only_the_calls_that_are_opened(hostile, show, cells, calls):
    page = show(to_html([with_calls(hostile[0][-1], calls)] * cells))
    assert not page.all(".group .call") and "1 failed" in page.texts(".group > summary")[-1]
    page.all(".group > summary")[-1].send_keys(Keys.ENTER)
    WebDriverWait(page.driver, 10, 0.01).until(lambda _: page.all(".group .call"))
    assert page.texts(".group .call pre")[-1] == AS_SHOWN
    assert len(page.all(".group .call")) == min(calls, 100)
    assert set(markup_of(page)[0]) <= {*OURS.split(), "script", "noscript"}


def test_a_long_page_works_without_scripts(hostile, show, monkeypatch):
    monkeypatch.setattr("codemode._core.history.page._MAX_BUILT", 1)
    page = show(to_html([with_calls(hostile[0][-1], 3)]), frame="sandbox")
    page.all(".group > summary")[0].send_keys(Keys.ENTER)
    assert page.all(".call")[-1].is_displayed()


@pytest.mark.parametrize("history", [History(values=False), History(redact=lambda value: 7)])
def test_a_page_is_drawn_whatever_was_left_out(history):
    records, _ = hostile_session(history)
    assert records[-1].to_dict()["output"] == ("7\n7" if history.values else "")
    page = to_html(records)
    assert "<b>Denied</b>" in page and "Promise" not in page


def test_the_failing_line_of_a_long_cell_is_in_view(run):
    lines = [*(f"let v{n};" for n in range(102)), "null.x;", "1"]
    in_view, _ = run("\r\n".join(lines))._repr_html_().split("All 104 lines")
    assert "<mark>null.x;</mark>" in in_view and "v1;" not in in_view


def page_of(show, source, tools=(), then=None, limits=None, **options):
    """Run a cell, do `then(session, result)`, and show the session's history."""
    with sync.Runtime(
        [*TOOLS, refund, *tools], limits=limits, **{"history": True} | options
    ) as runtime:
        result = (session := runtime.session("s")).exec(source)
        if then:
            then(session, result)
        return show(to_html(session.history()))


def statuses(page):
    return page.texts(".call > summary > b")


def test_a_running_cell_shows_its_calls_so_far(show):
    source = "await tools.add({a: 1, b: 2}); const rest = tools.hang(); await tools.add({a: 1, b: 2}); yield_control(); await rest"  # noqa: E501
    page = page_of(show, source, limits=Limits(linger_seconds=0))
    assert (page.texts(".badge"), statuses(page)) == (["running"], ["ok", "running", "ok"])


def test_an_approval_that_has_expired_says_so(show):
    page = page_of(show, "tools.refund({note: ''})", limits=Limits(approval_seconds=1e-6))
    assert page.texts(".pause") == ["Paused: 1 approval has expired"]
    assert statuses(page) == ["expired"]


@pytest.mark.parametrize(("values", "gist"), [(True, "order.amount: 300 → 30"), (False, "")])
def test_each_paused_row_has_its_decision_and_an_edit_its_change(show, values, gist):
    def decide(session, paused):
        one, two, three, _ = paused.approvals
        edit = {three.id: {"order": three.input["order"] | {"amount": 30}}}
        session.resume(paused.cell_id, approve=[one.id], deny={two.id: ""}, edit=edit)

    pay = Tool("pay", "", {}, lambda args, ctx: None, approval=True)
    source = "for (const _ of 'abcd') tools.pay({order: {note: 'x'.repeat(500), amount: 300}})"
    page = page_of(show, source, [pay], decide, history=History(values=values))
    assert statuses(page)[:4] == ["approved", "denied", "edited", "waiting"]
    assert (
        dict(zip(*(page.texts(f".decision summary {tag}") for tag in "bi"), strict=True))["Edited"]
        == gist
    )


def test_a_page_of_some_cells_says_which(show):
    with sync.Runtime(history=True) as runtime:
        for _ in range(3):
            runtime.run("1")
        page = show(to_html(runtime.history(limit=2)))
    assert "2 cells, and there are more" in page.texts("main")[0]


def test_late_failures_and_the_slowest_of_many_calls_are_listed_whole(show):
    async def work(n: int, padding: str) -> None:
        time.sleep(0.05 * (n == 150))
        if n >= 297:
            raise ToolError(f"no {n}")

    source = "for (let n = 0; n < 300; n++) await tools.work({n, padding: 'x'.repeat(1500)}).catch(() => {})"  # noqa: E501
    page = page_of(show, source, [work], history=History(max_bytes=20_000))
    assert page.under("was told", ".picked") == ["no 297", "no 298", "no 299"]
    failed, slowest = page.texts(".picked")
    assert failed.count("Arguments") == 3 and re.search(r"/code-(\d+)", slowest)[1] == "151"


def test_panics_are_counted_whole(show):
    source = "await Promise.allSettled(Array.from({length: 300}, () => tools.panic()))"
    page = page_of(show, source, history=History(max_bytes=2000))
    assert "300 times" in page.texts(".error h3")[0]


def test_time_in_a_queue_is_shown_apart(show):
    slow = tool(lambda: time.sleep(0.05), name="slow", concurrency="exclusive")
    page = page_of(show, "await Promise.all([tools.slow(), tools.slow()])", [slow])
    assert page.all(".call:has(.queue)") == page.all(".call")[1:]
    assert re.fullmatch(r"[\d.]+ ms \+ [\d.]+ ms queued", page.texts(".row > span")[-1])


@pytest.mark.parametrize(("history", "widths"), [(History(), [3]), (History(max_bytes=50), [])])
def test_an_image_is_shown_within_a_limit_and_counted_as_shown(show, history, widths):
    draw = tool(lambda: data_url(picture(3, 2)), name="picture")
    page = page_of(show, "image(await tools.picture())", [draw], history=history)
    assert page.evaluate("return [...document.images].map((each) => each.naturalWidth)") == widths
    assert ("left out here" in page.texts("section")[0]) == (not widths)
    assert page.under("Kept from", "section") == ["0 B"]


def test_long_names_are_whole_on_a_phone_and_arabic_moves_no_neighbour(show):
    name = "github__add_pull_request_review_comment_to_pending_review"
    source, tools = f"await tools.{name}(['محمد', 100, 250])", [Tool(name, "", {}, lambda *_: 1)]
    page = page_of(show, source, tools)
    lefts = page.evaluate("""
        return [...document.querySelector(".call summary i").childNodes].map((node) => {
            const range = new Range();
            range.selectNode(node);
            return range.getBoundingClientRect().left;
        });""")
    assert len(lefts) == 3 and lefts == sorted(lefts)
    page = page_of(partial(show, frame="width=390 height=800"), source, tools)
    box = page.all(".call code span")[0].rect
    assert box["x"] + box["width"] <= 390
