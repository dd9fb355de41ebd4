"""The evidence view, in a browser."""

import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from recontext import EvidenceCopy, InputError, Segment, Span
from recontext.method.attribution import Attribution
from recontext.method.replay import Round
from recontext.text.segments import join_segments
from recontext.view import Result, evidence_page, wrap_in_iframe
from tests.paper_figs.browser import HOSTILE_TEXT, launch_chromium

DESKTOP = {"width": 1200, "height": 700}
PHONE = {"width": 390, "height": 700}
BOOK_LINES = [f"Line {number} tells of the mill by the river." for number in range(14_600)]


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """Yield a function that loads HTML. All tests share one browser and one tab."""
    directory = tmp_path_factory.mktemp("view")
    page_numbers = itertools.count()

    def open_html(html, viewport=DESKTOP):
        path = directory / f"{next(page_numbers)}.html"
        path.write_text(html, encoding="utf-8")
        page.mouse.move(0, 0)
        page.set_viewport_size(viewport)
        page.goto(path.as_uri())
        return page

    (directory / "blank.html").touch()
    with launch_chromium(allowed_directory=directory) as open_file:
        page = open_file(directory / "blank.html")
        yield open_html


def find_span(text, sentence):
    return Span.of(text, text.index(sentence), text.index(sentence) + len(sentence))


def make_result(text, round_specs, question="Who?", answer="Ann"):
    """Build a result with one token for each word and two for a bee emoji, between template tokens.

    Each of `round_specs` is the round's sentence and its most relevant word, or None for no relevance.
    """
    word_offsets = []
    for match in re.finditer(r"\S+|\s+$", text):
        word_offsets += [match.span()] * (2 if match[0] == "🐝" else 1)
    offsets = np.array([(-9, -4), (-4, 0), *word_offsets, (len(text), len(text) + 2)])
    rounds = []
    pool = []
    for sentence, peak_word in round_specs:
        relevance = None
        if peak_word:
            background = np.resize([1e-6, 2e-4, 1e-3], len(offsets))
            relevance = np.where(offsets[:, 0] == text.index(peak_word), 0.1, background)
            relevance[0] = 0.8  # The attention sink must not set the scale.
        span = find_span(text, sentence)
        pool = [*pool, span]
        rounds.append(Round([span], pool, relevance=relevance))
    prompt = SimpleNamespace(text=text, prefix=SimpleNamespace(offsets=offsets))
    return Result(question, answer, rounds, replay_tokens=9, cut_off=False, thought="", prompt=prompt)


def get_text(page, selector):
    return "".join(page.locator(selector).all_text_contents())


def get_darkest_text(page):
    page.wait_for_selector("main span")
    return get_text(page, 'main span[style*="--shade: 9"]').strip()


def is_unclipped(page, selector):
    """Return whether the first match of `selector` is wholly inside the window and its scrolling ancestors."""
    return page.locator(selector).first.evaluate(
        """(element) => new Promise((resolve) =>
            new IntersectionObserver(([entry]) => resolve(entry.intersectionRatio > 0.99)).observe(element))"""
    )


def press_keys(page, *keys):
    """Press `keys` in the document pane, and return the readout."""
    page.focus("main")
    for key in keys:
        page.keyboard.press(key)
    return get_text(page, "#readout")


def click_minimap(page, fraction):
    """Click the pixel nearest to `fraction` of the strip's height, and return that pixel's exact fraction."""
    box = page.locator("#minimap").bounding_box()
    y = round(box["y"] + fraction * box["height"])
    page.mouse.click(box["x"] + 10, y)
    return (y - box["y"]) / box["height"]


def set_word_relevance(result, values):
    """Replace the relevance of the words in the first round of `result`."""
    return replace(result, rounds=[replace(result.rounds[0], relevance=np.array([0.8, 0, *values, 0]))])


def test_round_buttons_switch_the_shading_with_correct_offsets_after_emoji(open_page):
    text = "Bees 🐝 and 👩‍🌾 farmers.\r\nAnn built the 𝔪ill. Then 🌧 came. Bo sold it."
    page = open_page(evidence_page([make_result(text, [("Ann built the 𝔪ill.", "🐝"), ("Bo sold it.", "sold")])]))
    assert get_darkest_text(page) == "🐝"
    assert "to 0.20" in get_text(page, "#scale")
    assert (get_text(page, "main .new"), get_text(page, "main .previous")) == ("Ann built the 𝔪ill.", "")
    page.click("text=Round 2 >> nth=0")
    assert get_darkest_text(page) == "sold"
    assert (get_text(page, "main .new"), get_text(page, "main .previous")) == ("Bo sold it.", "Ann built the 𝔪ill.")
    assert get_text(page, "main") == text


def test_effect_button_shades_positive_and_negative_sentences(open_page):
    text = "🐝 Ann built it. Bo sold it. Cy saw it."
    spans = [find_span(text, sentence) for sentence in ("Ann built it.", "Bo sold it.")]
    scores = np.zeros((2, 3, 2))
    scores[1, 2, 0] = 0.5
    scores[0, 1, 1] = -0.02
    result = replace(
        make_result(text, [("Cy saw it.", "saw")]), attribution=Attribution(spans, scores, -1.0, scores[..., :0])
    )
    page = open_page(evidence_page([result]))
    page.click("button:text-is('Effect')")
    assert (get_darkest_text(page), get_text(page, "main .negative")) == ("Ann built it.", "Bo sold it.")
    assert "+0.50, most through head 1-2" in get_text(page, "#strongest")
    assert get_text(page, "#readout") == 'Effect +0.50, rank 1: "Ann built it."'
    assert press_keys(page, "ArrowRight") == 'Effect -0.020, rank 2: "Bo sold it."'
    page.hover("main span:has-text('Ann')")
    assert get_text(page, "#readout") == 'Effect +0.50, rank 1: "Ann built it."'
    page.click("#strongest a >> nth=1")
    assert (get_text(page, "main .selected"), get_text(page, "main")) == ("Bo sold it.", text)
    page.click("button:text-is('Round 1')")
    assert get_darkest_text(page) == "saw"
    assert page.locator("#effects").is_hidden()
    assert page.locator(".negative").count() == 0


def test_given_pool_and_edits_of_copies_are_listed(open_page):
    text = "Ann built it. Bo sold it."
    given_copy = EvidenceCopy(find_span(text, "Ann built it."), text=HOSTILE_TEXT, gate=0.5)
    cached_copy = EvidenceCopy(find_span(text, "Bo sold it."), keys="cached")
    result = replace(make_result(text, []), initial_pool=[given_copy])
    page = open_page(
        evidence_page([result, replace(result, rounds=[Round([cached_copy.span], [given_copy, cached_copy])])])
    )
    assert "given pool" in get_text(page, "#status")
    assert f"given (text: {HOSTILE_TEXT}, gate: 0.5)" in get_text(page, "#pool")
    page.select_option("#questions", index=1)
    assert page.locator("#pool a").all_text_contents() == ["Bo sold it.", "Ann built it."]
    assert "round 1 (keys: cached)" in get_text(page, "#pool")


def test_labels_are_displayed_as_text_in_the_document_and_in_every_list(open_page):
    text = join_segments([Segment("Ann built it.", HOSTILE_TEXT), Segment("Bo sold it.", "a.py", first_line=7), "End."])
    result = make_result(text, [("Ann built it.", "built"), ("Bo sold it.", None), ("End.", None)])
    scores = np.ones((1, 1, 3))
    page = open_page(evidence_page([replace(result, attribution=Attribution(result.pool, scores, -1.0, scores))]))
    assert get_text(page, "#new-evidence cite") == HOSTILE_TEXT
    page.click("button:text-is('Round 3')")
    assert page.locator("#pool cite").all_text_contents() == [HOSTILE_TEXT, "a.py:7"]
    page.click("button:text-is('Effect')")
    assert page.locator("#strongest cite").all_inner_texts() == [HOSTILE_TEXT, "a.py:7"]
    assert get_text(page, "main") == text
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0


def test_pointer_and_keyboard_read_each_tokens_relevance_and_rank(open_page):
    text = "🐝 Ann built <b>it</b> by May"
    result = set_word_relevance(make_result(text, [("Ann built", None)]), [0.01, 0.02, 0.1231, 0.1234, 4.56e-9, 0, -2])
    page = open_page(evidence_page([result]))
    expected_readouts = [
        'Relevance 0.030, rank 3: "🐝 "',
        'Relevance 0.12, rank 2: "Ann "',
        'Relevance 0.12, rank 1: "built "',
        'Relevance 4.6e-9, rank 4: "<b>it</b> "',
        'Relevance 0: "by "',
        'Relevance -2.0: "May"',
    ]
    assert get_text(page, "#readout") == expected_readouts[2]
    assert get_darkest_text(page) == "Ann built"
    for word, expected in zip(text.split(), expected_readouts, strict=True):
        page.locator("main span", has_text=word).hover()
        assert (get_text(page, "#readout"), get_text(page, "main .cursor").strip()) == (expected, word)
    assert press_keys(page, "ArrowRight") == expected_readouts[-1]
    assert [press_keys(page, "ArrowLeft") for _ in range(6)] == [expected_readouts[i] for i in (4, 3, 2, 1, 0, 0)]
    assert [press_keys(page, key) for key in "tnnp"] == [expected_readouts[i] for i in (2, 1, 0, 1)]
    assert press_keys(page, "Alt+n") == expected_readouts[1]


def test_values_reach_the_page_with_two_significant_digits(open_page):
    generator = np.random.default_rng(0)
    values = [0, 1, 0.0996, 9.99e3, *(generator.choice([-1, 1], 500) * 10 ** generator.uniform(-38, 3, 500))]
    page = open_page(evidence_page([set_word_relevance(make_result("a " * 503 + "b", [("b", None)]), values)]))
    expected = [float(f"{value:.1e}") for value in values]
    np.testing.assert_allclose(page.evaluate("[...state.layer.values]"), expected, rtol=1e-12)


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_new_evidence_is_visible_after_a_long_answer_and_a_long_pool(open_page, viewport):
    text = " ".join(BOOK_LINES[:400])
    result = make_result(text, [*((line, None) for line in BOOK_LINES[:7]), (BOOK_LINES[300], "300")], "W" * 200)
    page = open_page(evidence_page([replace(result, answer="A long answer. " * 200)] * 2), viewport)
    page.click("button:text-is('Round 7')")
    page.click("#previous-evidence a >> nth=-1")
    page.click("button:text-is('Round 8')")
    assert get_text(page, "#new-evidence a") == get_text(page, "main .new") == BOOK_LINES[300]
    assert page.locator("#new-evidence").get_attribute("start") == "8"
    for selector in ("#new-evidence li", "main .new", "main .cursor", "#readout b", "[aria-pressed=true]", "#minimap"):
        assert is_unclipped(page, selector), selector
    assert page.locator("main").bounding_box()["height"] > viewport["height"] / 3
    layout = page.evaluate(
        """({
            overflows: [...document.querySelectorAll("html, main, #summary, #lists")]
                .map((element) => element.scrollWidth - element.clientWidth),
            fontSizes: [...document.querySelectorAll("aside *, footer *, main")]
                .map((element) => parseFloat(getComputedStyle(element).fontSize)),
        })"""
    )
    assert layout["overflows"] == [0, 0, 0, 0]
    assert min(layout["fontSizes"]) >= 12


@pytest.mark.parametrize("has_relevance", [True, False])
def test_minimap_click_centres_the_clicked_offset(open_page, has_relevance):
    text = "\n".join(BOOK_LINES[:300])
    page = open_page(evidence_page([make_result(text, [(BOOK_LINES[0], "0" if has_relevance else None)])]))
    for fraction in (0.35, 0.4, 0.85):  # The first two are in one block.
        offset = int(click_minimap(page, fraction) * len(text))
        centre_line = page.locator("main").evaluate(
            """(pane) => {
                const { left, top, height } = pane.getBoundingClientRect();
                const { offsetNode, offset } = document.caretPositionFromPoint(left + 30, top + height / 2);
                const range = new Range();
                range.setStart(pane, 0);
                range.setEnd(offsetNode, offset);
                return range.toString().split("\\n").length - 1;
            }"""
        )
        assert centre_line == text.count("\n", 0, offset)


def test_arrow_key_resumes_at_the_first_visible_token_after_scrolling(open_page):
    page = open_page(evidence_page([make_result("\n".join(BOOK_LINES[:300]), [(BOOK_LINES[0], "0")])]))
    page.evaluate("document.querySelector('main').scrollTop = 4000")
    assert press_keys(page, "ArrowRight").endswith('"Line "')
    assert page.evaluate("document.querySelector('main').scrollTop") == 4000
    assert 0 <= page.locator("main .cursor").bounding_box()["y"] < 30


def test_questions_have_separate_relevance_and_evidence(open_page):
    text = "Ann built it. Bo sold it."
    results = [make_result(text, [("Ann built it.", "Ann")]), make_result(text, [("Bo sold it.", "sold")], "Why?")]
    page = open_page(evidence_page(results))
    for index, question, sentence, word in [(1, "Why?", "Bo sold it.", "sold"), (0, "Who?", "Ann built it.", "Ann")]:
        page.select_option("#questions", index=index)
        assert [get_text(page, selector) for selector in ("#question", "main .new")] == [question, sentence]
        assert get_text(page, "#readout") == f'Relevance 0.10, rank 1: "{word} "'


def test_view_in_a_hidden_iframe_scrolls_to_the_evidence_when_displayed(open_page):
    html = evidence_page([make_result("\n".join(BOOK_LINES[:300]), [(BOOK_LINES[200], "200")])])
    page = open_page(f"<div hidden>{wrap_in_iframe(html)}</div>")
    page.evaluate("document.querySelector('div').hidden = false")
    assert 0 < page.frames[1].locator("main .cursor").bounding_box()["y"] < 540


@pytest.mark.parametrize("in_iframe", [False, True])
def test_markup_is_displayed_as_text(open_page, in_iframe):
    text = f'Start. {HOSTILE_TEXT} /* script */ "data goes here" End.'
    html = evidence_page([make_result(text, [(HOSTILE_TEXT, "End.")], HOSTILE_TEXT, HOSTILE_TEXT)])
    page = open_page(wrap_in_iframe(html)).frames[1] if in_iframe else open_page(html)
    page.click("#pool a")
    assert get_text(page, "main") == text
    for selector in ("#question", "#answer", "#pool a", "main .selected"):
        assert get_text(page, selector) == HOSTILE_TEXT
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0


def test_question_menu_switches_between_results_without_relevance_or_rounds(open_page):
    text = "Ann built it. Bo sold it."
    results = [make_result(text, [("Bo sold it.", None)]), make_result(text, [], "Why?", "No idea")]
    page = open_page(evidence_page(results))
    assert get_darkest_text(page) == ""
    assert "no relevance" in get_text(page, "#status")
    page.select_option("#questions", index=1)
    assert (get_text(page, "#answer"), get_text(page, "main .new")) == ("No idea", "")
    assert "No replay" in get_text(page, "#status")


@pytest.mark.parametrize(("separator", "viewport"), [("\n", DESKTOP), (" ", PHONE)], ids=["lines", "one-line-phone"])
def test_book_renders_lazily_and_links_marks_and_keys_scroll_to_their_target(open_page, separator, viewport):
    text = separator.join(BOOK_LINES)
    result = make_result(text, [(BOOK_LINES[14_000], "14000"), (BOOK_LINES[7_000], "7000")])
    assert len(result.prompt.prefix.offsets) > 131_072
    html = evidence_page([result])
    page = open_page(html, viewport)
    page.click("text=Round 2 >> nth=0")
    page.click("#new-evidence a")
    assert get_darkest_text(page) == "7000"
    assert get_text(page, "main .selected") == BOOK_LINES[7_000]
    assert is_unclipped(page, "main .selected")
    click_minimap(page, text.index(BOOK_LINES[14_000]) / len(text) + 0.002)
    assert is_unclipped(page, "main .previous")
    assert press_keys(page, "t") == 'Relevance 0.10, rank 1: "7000 "'
    assert is_unclipped(page, "main .cursor")
    assert page.locator("main span").count() < 10_000
    assert len(html) < 2.5 * len(text)
    assert get_text(page, "main") == text


@pytest.mark.parametrize("results", [[], [make_result("One.", []), make_result("Two.", [])]])
def test_evidence_page_requires_exactly_one_document(results):
    with pytest.raises(InputError, match="same document"):
        evidence_page(results)
