"""Test the presentation of figures: user styles, fonts, display names, panel letters and captions."""

import io
import warnings

import matplotlib
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib.font_manager import fontManager
from matplotlib.image import imread
from matplotlib.text import Text

from experiments.figures import caption, figure
from paper_figs.rendering.display_names import format_display_name
from paper_figs.rendering.render import MissingFontWarning
from recontext.errors import InputError
from tests.paper_figs.synthetic_runs import generate_method_records, write_run

UNSUPPORTED_CHARACTER = "\U00017000"  # Tangut, which stands in for a script that no installed font has


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "main-135M", generate_method_records(items=40, noise=0.1))


def get_texts(chart_figure):
    return [text.get_text().strip() for text in chart_figure.findobj(Text) if text.get_text()]


def test_figure_shows_display_names_and_caption_has_metadata(run):
    texts = " | ".join(get_texts(figure("methods", run))).replace("\n", " ")
    assert "(a) Minus Vanilla" in texts and "(c) Mean" in texts and "BM25 (as long as Focused)" in texts
    assert not any(word in texts for word in ("main-135M", "match=", "recontext", "Methods against", "95%", "n = "))
    caption_text = caption("methods-main-135M", run)
    assert (
        caption_text.startswith("Methods against Vanilla.")
        and "n = 40." in caption_text
        and "95% intervals" in caption_text
    )


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("recontext R=3 backfill=True", "ReContext (R = 3, backfill)"),
        ("focused without=words − focused", "Focused (without words) − Focused"),
        ("nq length=16000 + hotpotqa", "NQ (16,000 tokens) + HotpotQA"),
        ("masked", "masked"),
        ("my gold method x=1", "my gold method x=1"),
    ],
)
def test_format_display_name_replaces_known_labels(label, name):
    assert format_display_name(label) == name


def test_figure_uses_and_preserves_user_style(run):
    user_settings = {
        "font.size": 12,
        "font.family": "serif",
        "figure.figsize": (9, 2),
        "axes.prop_cycle": "cycler(color='rg')",
    }
    default_figure = figure("methods", run)
    with matplotlib.rc_context(user_settings | {"text.usetex": True}):
        styled_figure = figure("methods", run)
        assert matplotlib.rcParams["axes.spines.top"]
    for chart_figure, size, family, colour, width in (
        (default_figure, 7.5, "sans-serif", "#0072B2", 7.2),
        (styled_figure, 12, "serif", "r", 9),
    ):
        chart_figure.savefig(io.BytesIO(), format="svg")
        axes = chart_figure.axes[0]
        texts = [axes.xaxis.label, *axes.get_xticklabels(), *axes.get_yticklabels()]
        assert {(text.get_fontsize(), text.get_fontfamily()[0]) for text in texts} == {(size, family)}
        assert (axes.lines[0].get_color(), chart_figure.get_figwidth()) == (colour, width)


def test_figures_command_accepts_style_and_name(cli, run, tmp_path):
    cli("figures", run, "--only", "controls-main-135M", "--style", "dark_background", "--out", tmp_path / "out")
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"controls-main-135M"}
    assert imread(tmp_path / "out/controls-main-135M.png")[..., :3].mean() < 0.2
    assert caption("controls", run) in (tmp_path / "out/controls-main-135M.txt").read_text(encoding="utf-8")
    with pytest.raises(SystemExit, match="not a file or a style"):
        cli("figures", run, "--style", "nature")


def test_figure_rejects_ambiguous_or_unavailable_name(run, tmp_path):
    other_run = write_run(tmp_path / "other", generate_method_records())
    for name, message in (("methods", "methods-main-135M, methods-other"), ("causal", "needs the causal probe")):
        with pytest.raises(InputError, match=message):
            figure(name, run, other_run)


def build_single_glyph_font(character, path):
    """Write a font to `path` that maps `character` to a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 900), (900, 900), (900, 0)):
        pen.lineTo(corner)
    pen.closePath()
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=0)
    builder.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return path


def test_figure_uses_fallback_font_or_warns(tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", generate_method_records({"vanilla": 0, UNSUPPORTED_CHARACTER: 1}))
    monkeypatch.setattr(fontManager, "ttflist", [font for font in fontManager.ttflist if "DejaVu" in font.name])
    with pytest.warns(MissingFontWarning, match=UNSUPPORTED_CHARACTER):
        figure("methods", run)
    fontManager.addfont(build_single_glyph_font(UNSUPPORTED_CHARACTER, tmp_path / "squares.ttf"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each glyph that it cannot draw
        chart_figure = figure("methods", run)
        chart_figure.savefig(io.BytesIO(), format="png")
    assert chart_figure.axes[0].get_yticklabels()[0].get_fontfamily() == ["sans-serif", "Squares"]
