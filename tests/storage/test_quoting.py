import json
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from halograph.flows.reports import markdown
from halograph.storage import quoting
from support.awkward import AWKWARD, rendered

PIECES = [*"\\`*_~|<>[]()!#&;+-=.1a é$\r\n\t\x1b", "&lt;", "~~", "<b>", "```", "    ", "---"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TEXTS)
@example(" ".join(AWKWARD))
@example("1. a")
def test_markdown_shows_any_text_as_it_is_in_every_place(text):
    shown = quoting.for_line(text.replace("\n", " ")).strip()
    assert rendered(quoting.for_markdown(text)) == ([("p", shown)] if shown else [])
    assert rendered(markdown.bullets([text])) == [("ul", ""), ("li", shown)]
    cells = [found for found in rendered(markdown.table([text, "b"], [["c", text]])) if found[0] in ("th", "td")]
    assert cells == [("th", shown), ("th", "b"), ("td", "c"), ("td", shown)]
    assert rendered(markdown.verbatim([text])) == [("pre", ""), ("code", quoting.for_line(text).strip())]


@pytest.mark.parametrize("text", ["val_accuracy", "-0.5", "R&D", "/data/a-b.csv", "1.5 s", "10,000 > 9", "顧客 é"])
def test_ordinary_text_is_left_alone(text):
    assert quoting.for_markdown(text) == quoting.for_terminal(text) == text


def test_a_terminal_is_sent_nothing_that_acts_on_it():
    assert quoting.for_terminal("a\x1b[2J\rb\n\u202ec\x9b\udcff") == "a\\x1b[2J\\rb\n\\u202ec\\x9b\\udcff"
    assert quoting.for_line("a\nb") == "a\\nb"


@pytest.mark.parametrize("text", AWKWARD)
def test_a_picture_holds_a_name_as_text(text):
    assert ElementTree.fromstring(f"<text>{quoting.for_svg(text)}</text>").text == quoting.for_line(text)


@pytest.mark.parametrize("name", ["line", "terminal", "markdown", "svg", "plot", "run_name", "json"])
def test_every_destination_masks_secrets(name):
    assert "s3cret" not in getattr(quoting, f"for_{name}")("ftp://a:s3cret@localhost/e")


def test_names_become_distinct_files_and_those_that_fit_are_kept(tmp_path):
    names = ["顧" * 90, "顧" * 89 + "客", "a/b", "a-b", "..", "", *AWKWARD]
    for name in names:
        (tmp_path / f"scheduled-predict-{quoting.for_file_name(name)}").touch()
    assert len(list(tmp_path.iterdir())) == len(names)
    assert [quoting.for_file_name(name) for name in ("churn by day", "顧" * 78)] == ["churn by day", "顧" * 78]


def test_json_is_strict():
    text = quoting.for_json({"loss": [float("inf"), 0.5], "r2": (float("nan"),)})
    assert json.loads(text, parse_constant=pytest.fail) == {"loss": [None, 0.5], "r2": [None]}
