"""The page and the notebook's view, in a real Chromium."""

import re
import shutil
import time
from dataclasses import replace

import pytest
from pictures import data_url, picture
from support import TOOLS

from codemode import History, Limits, Tool, ToolError, sync, tool
from codemode.history import to_html

HOSTILE = (
    "\"'></pre></code></i></summary></details></title></style></noscript>--><script>hit()</script>"
    "<img src=x onerror=hit()><a href=javascript:hit()>$x$</a>&lt;<plaintext><!--\u202e\0"
)
AS_SHOWN = HOSTILE.replace("\u202e", "\\u202e").replace("\0", "\\x00")
OURS = "html head meta title style body main section header h1 h2 h3 dl dt dd div pre code mark b i"
OURS += " span p time details summary"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium, as the command chromium")
    with api.sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def show(browser, tmp_path):
    contexts, effects, path = [], [], tmp_path / "page.html"

    def load(html, **options):
        """By default the page's own policy is off, so escaping alone has to keep it harmless."""
        contexts.append(browser.new_context(**{"bypass_csp": True} | options))
        page = contexts[-1].new_page()
        page.expose_function("hit", lambda: effects.append("a script ran"))
        page.on("request", lambda request: effects.append(request.url))
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield load
    for context in contexts:
        context.close()
    assert set(effects) == {path.as_uri()}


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
    return page.evaluate("""() => {
        const all = [...document.querySelectorAll("*")];
        return [all.map((e) => e.localName), all.flatMap((e) => e.getAttributeNames())];
    }""")


def test_hostile_text_in_every_field_stays_text(hostile, show):
    page = show(to_html(hostile[0], title=HOSTILE))
    tags, attributes = markup_of(page)
    assert set(tags) <= set(OURS.split()) and not [a for a in attributes if a.startswith("on")]
    assert page.title() == page.inner_text("h1") == AS_SHOWN
    page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    cell = page.locator("section").last
    assert cell.locator("mark").text_content().endswith(AS_SHOWN.removesuffix("\\x00"))
    assert AS_SHOWN in cell.locator("dd").first.text_content()
    assert AS_SHOWN in page.locator("h2").first.text_content()
    assert AS_SHOWN in cell.locator(".decision summary").first.text_content()
    for label in "Result", "Output", "Reason", "The cell was told", "Traceback", "Raised", "Error":
        blocks = cell.locator(f"h3:has-text('{label}') + pre").all_text_contents()
        assert any(AS_SHOWN in block for block in blocks), label
    page.set_viewport_size({"width": 400, "height": 5000})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_a_notebook_shows_results_and_records_and_keeps_its_own_style(hostile, show):
    records, (paused, ended) = hostile
    views = "".join(each._repr_html_() for each in (paused, ended, records[-1]))
    page = show(f'<meta charset="utf-8"><pre id="own">a notebook</pre>{views}')
    assert set(markup_of(page)[0]) <= set(OURS.split())
    assert page.locator(".badge").all_text_contents() == ["paused", "failed", "failed"]
    first = page.locator("section").first
    assert first.locator(".pause").text_content() == "Paused: 2 calls await approval"
    assert page.locator("mark").count() == 2
    assert page.evaluate("getComputedStyle(own).padding") == "0px"


def test_the_keyboard_opens_a_call(hostile, show):
    page = show(to_html(hostile[0][-1:]))
    result = page.locator(".call pre").nth(1)
    assert not result.is_visible()
    for key in "Tab", "Tab", "Enter":  # The source, which scrolls, and then the first call.
        page.keyboard.press(key)
    assert result.is_visible() and result.text_content() == AS_SHOWN
    assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"


def luminance(colour):
    shares = (int(part) / 255 for part in re.findall(r"\d+", colour))
    red, green, blue = (s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_of_wcag_aa(hostile, show, scheme):
    page = show(to_html(hostile[0]))
    page.emulate_media(color_scheme=scheme)
    pairs = page.evaluate("""() => {
        const behind = (e, own = getComputedStyle(e).backgroundColor) =>
            own.startsWith("rgba") ? behind(e.parentElement) : own;
        return [...document.querySelectorAll("main *")].filter((e) => e.textContent)
            .map((e) => [getComputedStyle(e).color, behind(e)]);
    }""")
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
    page = show(to_html([with_calls(hostile[0][-1], calls)] * cells), bypass_csp=False)
    assert page.locator(".group .call").count() == 0
    last = page.locator(".group > summary").last
    assert "1 failed" in last.text_content()
    last.press("Enter")
    assert page.locator(".group .call pre").last.text_content() == AS_SHOWN
    assert page.locator(".group .call").count() == min(calls, 100)
    assert set(markup_of(page)[0]) <= {*OURS.split(), "script", "noscript"}


def test_a_long_page_works_without_scripts(hostile, show, monkeypatch):
    monkeypatch.setattr("codemode._core.history.page._MAX_BUILT", 1)
    page = show(to_html([with_calls(hostile[0][-1], 3)]), java_script_enabled=False)
    page.locator(".group > summary").press("Enter")
    assert page.locator(".call").last.is_visible()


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
        return show(to_html(session.history()), bypass_csp=False)


def statuses(page):
    return page.locator(".call > summary > b").all_text_contents()


def test_a_running_cell_shows_its_calls_so_far(show):
    source = "await tools.add({a: 1, b: 2}); const rest = tools.hang(); await tools.add({a: 1, b: 2}); yield_control(); await rest"  # noqa: E501
    page = page_of(show, source, limits=Limits(linger_seconds=0))
    assert (page.inner_text(".badge"), statuses(page)) == ("running", ["ok", "running", "ok"])


def test_an_approval_that_has_expired_says_so(show):
    page = page_of(show, "tools.refund({note: ''})", limits=Limits(approval_seconds=1e-6))
    assert (page.inner_text(".pause"), statuses(page)) == (
        "Paused: 1 approval has expired",
        ["expired"],
    )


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
    assert page.inner_text(".decision:has-text('Edited') summary i") == gist


def test_a_page_of_some_cells_says_which(show):
    with sync.Runtime(history=True) as runtime:
        for _ in range(3):
            runtime.run("1")
        assert "2 cells, and there are more" in show(to_html(runtime.history(limit=2))).inner_text(
            "main"
        )


def test_late_failures_and_the_slowest_of_many_calls_are_listed_whole(show):
    async def work(n: int, padding: str) -> None:
        time.sleep(0.05 * (n == 150))
        if n >= 297:
            raise ToolError(f"no {n}")

    source = "for (let n = 0; n < 300; n++) await tools.work({n, padding: 'x'.repeat(1500)}).catch(() => {})"  # noqa: E501
    page = page_of(show, source, [work], history=History(max_bytes=20_000))
    failed, slowest = page.locator(".picked").all()
    assert failed.locator("h3:has-text('was told') + pre").all_text_contents() == [
        "no 297",
        "no 298",
        "no 299",
    ]
    assert failed.locator("h3:has-text('Arguments')").count() == 3
    assert "/code-151" in slowest.locator("p").first.text_content()


def test_panics_are_counted_whole(show):
    source = "await Promise.allSettled(Array.from({length: 300}, () => tools.panic()))"
    page = page_of(show, source, history=History(max_bytes=2000))
    assert "300 times" in page.inner_text(".error h3")


def test_time_in_a_queue_is_shown_apart(show):
    slow = tool(lambda: time.sleep(0.05), name="slow", concurrency="exclusive")
    page = page_of(show, "await Promise.all([tools.slow(), tools.slow()])", [slow])
    assert [row.locator(".queue").count() for row in page.locator(".call").all()] == [0, 1]
    assert re.fullmatch(
        r"[\d.]+ ms \+ [\d.]+ ms queued", page.locator(".row > span").last.text_content()
    )


@pytest.mark.parametrize(("history", "widths"), [(History(), [3]), (History(max_bytes=50), [])])
def test_an_image_is_shown_within_a_limit_and_counted_as_shown(show, history, widths):
    draw = tool(lambda: data_url(picture(3, 2)), name="picture")
    page = page_of(show, "image(await tools.picture())", [draw], history=history)
    assert page.evaluate("[...document.images].map((each) => each.naturalWidth)") == widths
    assert ("left out here" in page.inner_text("section")) == (not widths)
    assert page.inner_text("section dt:has-text('Kept from') + dd") == "0 B"


def test_long_names_are_whole_on_a_phone_and_arabic_moves_no_neighbour(show):
    name = "github__add_pull_request_review_comment_to_pending_review"
    page = page_of(
        show, f"await tools.{name}(['محمد', 100, 250])", [Tool(name, "", {}, lambda *_: 1)]
    )
    lefts = page.evaluate("""() => [...document.querySelector(".call summary i").childNodes].map((node) => {
        const range = new Range();
        range.selectNode(node);
        return range.getBoundingClientRect().left;
    })""")  # noqa: E501
    assert len(lefts) == 3 and lefts == sorted(lefts)
    page.set_viewport_size({"width": 390, "height": 800})
    box = page.locator(".call code span").bounding_box()
    assert box["x"] + box["width"] <= 390
