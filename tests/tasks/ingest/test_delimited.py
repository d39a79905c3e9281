import codecs
import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from halograph.flows.reports.data_report import report_warnings
from halograph.tasks.ingest.readers import lines
from support.ingesting import edges_of, features_of

CLEAN = "source,target,weight\n007,José,0.5\nJosé,NA,1250.25\nNA,007,2\n"
EXPECTED = {("007", "José"): 0.5, ("José", "NA"): 1250.25, ("NA", "007"): 2}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
ROWS = CLEAN.partition("\n")[2]
SAVED = {
    "mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n") + "\x1a",
    "bare cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1250", "1.250"),
    "quoted thousands": CLEAN.replace("1250.25", '"1,250.25"'),
    "excel's separator line": "sep=;\n" + GERMAN,
    "bars": CLEAN.replace(",", "|"),
    "aligned": "  " + CLEAN.replace(",", "  \t ").replace("\n", " \n "),
    "padded": CLEAN.replace(",", " ,\u00a0 "),
    "padded quotes": CLEAN.replace("José", ' "José" '),
    "all quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "title": "Who pays whom\nExported 2024-01-05, by the bank\n\n" + CLEAN,
    "padded title": "Payments, 2024;;\n;;\n" + GERMAN,
    "title as wide as the table": "Payments,2024,final\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "comments": "# it's 5\" long\n%% made, by, hand\n" + CLEAN + "# the, very, end\n#done\n",
    "header in a comment": "#" + CLEAN,
    "capitals": " Source , TARGET,Weight\n" + ROWS,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separator in the header": CLEAN.replace("\n", ",\n", 1),
    "trailing separator in the rows": "source,target,weight\n" + ROWS.replace("\n", ",\n"),
    "joined files": CLEAN.replace("2\n", "2\n\ufeffsource,target,weight\n"),
    "row names": "source target weight\n"
    + "".join(f"{at} {row}\n" for at, row in enumerate(ROWS.replace(",", " ").splitlines())),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it_gives_the_same_graph(load, form):
    assert edges_of(load(SAVED[form], edge={"weight": "weight"})) == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 2\n2\t3\n", {(1, 2), (2, 3)}),
        ("% sym\n% 2 3\n1 2 5 99\n2 3 5 99\n", {(1, 2), (2, 3)}),
        ("#Directed graph\n1 2\n2 3\n", {(1, 2), (2, 3)}),
        ("My edges\n1,2\n", {(1, 2)}),
        ("cited,citing\n1,2\n", {(1, 2)}),
        (",a,b\n0,5,6\n", {(5, 6)}),
        ("urn:a?b;c,urn:d\nurn:d,urn:e\n", {("urn:a?b;c", "urn:d"), ("urn:d", "urn:e")}),
        ("a,b\nb,c\n", {("a", "b"), ("b", "c")}),
        ("a,b,0.5\nc,d,1\n", {("a", "b"), ("c", "d")}),
        ("buyer,seller\nu1,u2\nu3,u4\nu5,u6\n", {("u1", "u2"), ("u3", "u4"), ("u5", "u6")}),
        ("u1,u2\nu3,u4\nu5,u6\nu7,u8\n", {("u1", "u2"), ("u3", "u4"), ("u5", "u6"), ("u7", "u8")}),
        ("src\tdst\nSmith, Ann\tLee, Bo\n", {("Smith, Ann", "Lee, Bo")}),
        ('src,dst\n" a ", b \n', {(" a ", "b")}),
        ('src,dst\n5" disk,"say \\"hi\\""\n', {('5" disk', 'say "hi"')}),
        ('src,dst\n"a\n# b",c\n', {("a\n# b", "c")}),
    ],
)
def test_headers_comments_and_quotes(load, text, expected):
    assert set(edges_of(load(text))) == expected


def test_parquet_values_are_never_trimmed(load):
    assert load({"src": [" a"], "dst": ["a"]}).ids().to_pylist() == [" a", "a"]


def test_a_single_column_may_hold_blanks(load):
    assert load("src,dst\nAnn Lee,Bo Li\n", "id\nAnn Lee\nBo Li\nCy Ng\n").num_nodes == 3


@pytest.mark.parametrize(
    ("text", "cause", "remedy", "expected"),
    [
        ("ann,bo\ncy,di\n", "names or data", {"header": False}, {("ann", "bo"), ("cy", "di")}),
        ("u,v\nv,w\n", "names or data", {"header": False}, {("u", "v"), ("v", "w")}),
        ("root,1\n1,2\n", "names or data", {"header": False}, {("root", "1"), ("1", "2")}),
        ("src,dst\n#py,go\n", "line 2", {"comment": ""}, {("#py", "go")}),
        ("src,dst\n1,2\n#3,4\n", "line 3", {"comment": "#"}, {(1, 2)}),
        ("#REF!,2\n2,3\n", "'#REF!,2'", {"comment": "#"}, {(2, 3)}),
        ("3\n1 2\n2 3\n", "does not fit", {"skip_rows": 1}, {(1, 2), (2, 3)}),
        ("src:dst\n1:2\n", "several columns", {"separator": ":"}, {(1, 2)}),
        (b"src,dst\n\x81\xe0,b\n", "line 2", {"encoding": "cp1251"}, {("\u0403\u0430", "b")}),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_settles_it(load, text, cause, remedy, expected):
    message = load.refusal(text)
    assert "edges.data" in message and cause in message and f"data.edges.{next(iter(remedy))}" in message
    assert set(edges_of(load(text, edge=remedy))) == expected


@pytest.mark.parametrize(("value", "with_comma", "with_dot"), [("1,250", 1.25, 1250), ("1.250", 1250, 1.25)])
def test_a_number_that_could_be_grouped_is_not_guessed(load, value, with_comma, with_dot):
    edges, nodes = "src,dst\n1,2\n", f"id;size\n1;{value}\n2;3\n"
    assert "data.nodes.decimal" in load.refusal(edges, nodes)
    for mark, expected in ((",", with_comma), (".", with_dot)):
        assert features_of(load(edges, nodes, node={"decimal": mark}))[0, 0] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 2 3\n2 3 4\n3 1\n4 1 2\n", "If each line lists a node's neighbours"),
        ("src,dst\n1,2\n3,4\n5", "line 4: expected 2 fields"),
        ("src,dst\n5,2,1\n3,4,1\n", "line 2: expected 2 fields"),
        ("src,dst\n1,2\n3,4,5\n6,7\n", "line 3: expected 2 fields"),
        ('src,dst\n1,2\n3,"4\n5,6\n', "line 3: a quote is never closed"),
        ("src,dst\n1,2\n\0\0\0\0", "zero bytes in line 3"),
        ("src,dst\né,a\n".encode() + "é,b\n".encode("cp1252"), "not valid utf-8 text near line 3"),
        ("src,dst\n1,2\n".encode("utf-16")[:-1], "not valid utf-16"),
        ("", "empty"),
        ("# nothing\n\n", "no rows"),
    ],
)
def test_damaged_text_is_refused_with_its_line(load, text, expected):
    assert expected in load.refusal(text)


def test_late_surprises_in_a_long_file(load, small_chunks):
    start = "src,dst\r\n" + "".join(f"{at},{at + 1}\r\n" for at in range(3000))
    graph = load((start + "007,é\r\n").encode("cp1252"))
    assert (graph.num_edges, ("007", "é") in edges_of(graph)) == (3001, True)
    assert "line 3,002" in load.refusal(start + "1,2,3\r\n")


def test_an_endless_line_is_refused(load, small_chunks, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 10_000)
    assert "a line over" in load.refusal("src,dst\n1,2\n" + "3" * 20_000)


def test_skipped_titles_and_spoilt_ids_are_reported(load):
    title, spoilt = sorted(report_warnings(load("Links\nsrc,dst\n1,2.0\n2,NaN\n3,1.200\n")), reverse=True)
    assert "'Links'" in title and "'1.200', '2.0', 'NaN'" in spoilt


@pytest.mark.parametrize("other", ["Jose\u0301", "JOSÉ", "José."])
def test_ids_that_are_spelt_almost_alike_are_reported(load, other):
    (warning,) = report_warnings(load(f"src,dst\nJosé,ann\nann,{other}\n"))
    assert "spoilt on export: 2" in warning


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(st.lists(st.text('ab ,;\t"\n#é\\', min_size=1, max_size=9), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_quoted_values_survive_block_boundaries(load, small_chunks, values, separator):
    pairs = [(f"n{at}", value) for at in range(600 // len(values)) for value in values]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("src", "dst"), *pairs])
    assert set(edges_of(load(text.getvalue()))) == set(pairs)
