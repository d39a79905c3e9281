"""A small file that unpacks to a great deal takes bounded memory, or is refused early."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from halograph.tasks.ingest import edges, limits
from halograph.tasks.ingest.readers import arrow_files, file_part
from halograph.tasks.ingest.readers.files import list_files
from halograph.tasks.ingest.readers.parquet import open_parquet
from support.ingesting import edges_of


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("pair", [(0, 0), (5, 3)])
def test_an_edge_that_repeats_endlessly_is_never_held_whole(load, small_chunks, monkeypatch, weight, pair):
    sorted_at_once, sort = [], edges._sort

    def measured(held):
        sorted_at_once.append(sum(len(codes) for codes, _ in held))
        return sort(held)

    monkeypatch.setattr(edges, "_sort", measured)
    others = "".join(f"{at},{at + 1},1\n" for at in range(9))
    text = "src,dst,w\n" + others + "".join(f"{pair[0]},{pair[1]},{w}\n" for w in (0.25, 3)) * 5000
    graph = load(gzip.compress(text.encode()), edge={"weight": weight, "undirected": True})
    assert max(sorted_at_once) < 5 * edges.RUN_EDGES
    assert edges_of(graph)[pair] == edges_of(graph)[pair[::-1]] == (weight and 16_250)
    assert (graph.report["edges"]["repeats"], graph.report["edges"]["repeat_examples"]) == (9999, [list(pair)])


def test_a_long_text_in_every_row_is_written_out_a_slice_at_a_time(load, monkeypatch):
    monkeypatch.setattr(file_part, "_BATCH_BYTES", 100_000)
    path = load.write("edges", {"src": ["a" * 1000] * 2000})
    (part,) = open_parquet(list_files(str(path), "data.edges")[0], "data.edges")
    assert [len(batch["src"]) for batch in part.batches(["src"])] == [100] * 20


def test_long_texts_that_only_compression_shrinks_take_short_batches(load):
    table = pa.table({"src": [f"{at}{'a' * 10_000}" for at in range(2000)]})
    pq.write_table(table, load.folder / "edges", use_dictionary=False, compression="zstd")
    (part,) = open_parquet(list_files(str(load.folder / "edges"), "data.edges")[0], "data.edges")
    assert max(batch["src"].nbytes for batch in part.batches(["src"])) < table.nbytes / 2


def test_an_orc_stripe_is_read_in_batches(load, monkeypatch):
    monkeypatch.setattr(arrow_files, "BATCH_VALUES", 1000)
    pyarrow.orc.write_table(pa.table({"src": np.zeros(10_000, int)}), load.folder / "edges")
    (part,) = arrow_files.open_orc(list_files(str(load.folder / "edges"), "data.edges")[0], "data.edges")
    assert [len(batch["src"]) for batch in part.batches(["src"])] == [1000] * 10


@pytest.mark.parametrize(
    ("edge_text", "node_text", "expected"),
    [
        ("src,dst\n1,2\n", "id\n" + "1\n2\n" * 20_000, "where most rows are repeats"),
        ("1," * 300_000 + "1\n", None, "a line of 300,001 values"),
        ("[" + '{"src": 1, "dst": 2},' * 100_000, None, "over 1 MiB, in a format that must be read in one piece"),
        ("graph [" + " " * 2_000_000, None, "must be read in one piece"),
    ],
    ids=["node rows", "columns", "json", "gml"],
)
def test_what_would_not_fit_is_refused_early(load, monkeypatch, edge_text, node_text, expected):
    monkeypatch.setattr(limits, "MAX_DOCUMENT_BYTES", 1 << 20)
    assert expected in load.refusal(*(text and gzip.compress(text.encode()) for text in (edge_text, node_text)))
