import bz2
import gzip
import io
import lzma
import pickle
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, TEST, TRAIN, VAL
from support.ingesting import edges_of, features_of, labels_of

SRC, DST = np.array([0, 0, 2]), np.array([1, 2, 1])
PAIRS = {(0, 1), (0, 2), (2, 1)}
MATRIX = scipy.sparse.csr_array(([1.0, 2.0, 3.0], (SRC, DST)), (4, 4))
CSV = b"src,dst\n0,1\n0,2\n2,1\n"
MARKET = "%%MatrixMarket matrix coordinate real symmetric\n% note\n4 4 2\n2 1 0.5\n3 3 2\n"


def saved(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def npz(**arrays):
    return saved(lambda stream: np.savez(stream, **arrays))


def zipped(*names):
    def write(stream):
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(zipfile.ZipInfo(name), CSV)

    return saved(write)


def arrow(new_writer, **options):
    def write(stream):
        with new_writer(stream, TABLE.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(TABLE, max_chunksize=2)

    return saved(write)


TABLE = pa.table({"src": SRC, "dst": DST})
PARQUET = saved(lambda stream: pq.write_table(TABLE, stream))
BINARY = {
    "feather": arrow(pa.ipc.new_file, compression="zstd"),
    "arrow stream": arrow(pa.ipc.new_stream),
    "orc": saved(lambda stream: pyarrow.orc.write_table(TABLE, stream)),
    "parquet": PARQUET,
    "gzipped parquet": gzip.compress(PARQUET, mtime=0),
    "gzip": gzip.compress(CSV, mtime=0),
    "bz2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": pa.compress(CSV, "zstd", asbytes=True),
    "lz4": pa.compress(CSV, "lz4", asbytes=True),
    "zip": zipped("edges.csv", "__MACOSX/._edges.csv"),
    "npy by rows": saved(lambda stream: np.save(stream, np.stack([SRC, DST]))),
    "npy by columns": saved(lambda stream: np.save(stream, np.stack([SRC, DST], axis=1).astype(">i4"))),
    "npz edge_index": npz(edge_index=np.stack([SRC, DST])),
    "npz ends": npz(source=SRC, target=DST),
    "npz parts": npz(indptr=MATRIX.indptr, indices=MATRIX.indices),
    **{
        layout: saved(lambda stream, layout=layout: scipy.sparse.save_npz(stream, MATRIX.asformat(layout)))
        for layout in ("csr", "csc", "coo")
    },
}


@pytest.mark.parametrize("form", BINARY)
def test_the_content_tells_the_format(load, form):
    assert set(edges_of(load(BINARY[form]))) == PAIRS


@pytest.mark.parametrize("form", BINARY)
def test_a_truncated_file_is_named_and_leaves_no_stage(load, form):
    for length in (12, len(BINARY[form]) // 2, len(BINARY[form]) - 3):
        assert "edges.data" in load.refusal(BINARY[form][:length])


@pytest.mark.parametrize("form", ["parquet", "feather", "orc", "gzip", "zip", "npy by rows", "csr"])
def test_a_damaged_file_never_gives_a_traceback(load, form):
    random, refused = np.random.default_rng(0), 0
    for _ in range(20):
        damaged = np.frombuffer(BINARY[form], np.uint8).copy()
        damaged[random.integers(len(damaged), size=2)] = random.integers(256, size=2)
        try:
            load(damaged.tobytes())
        except InputError as error:
            assert "edges.data" in str(error)
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (pickle.dumps([1, 2]), "a pickle"),
        (npz(edge_index=np.array([[0, 1], [1, None]], object)), "pickle"),
        (npz(other=SRC, more=DST), "'other', 'more'"),
        (npz(src=SRC, dst=DST[:2]), "unequal lengths"),
        (npz(indptr=[0, 1, 2], indices=[0, 9]), "cannot be read"),
        (npz(edge_index=[SRC, DST], x=np.ones((2, 1))), "not among the nodes"),
        (saved(lambda stream: np.save(stream, np.eye(2, dtype=int))), "could be either"),
        (zipped("a.csv", "b.csv"), "archive of 2 files"),
        (zipped("[Content_Types].xml", "xl/workbook.xml"), "a spreadsheet"),
        ("<?xml version='1.0'?><rows/>", "XML"),
        (zipped("data/data.pkl", "data/version"), "a PyTorch file"),
        (zlib.compress(CSV), "Spark and Snowflake call deflate"),
        ("```csv\nsrc,dst\n1,2\n```\n", "code fence"),
        ('// exported today\n{"src": 1, "dst": 2}\n', "JSON with comments"),
        (b"Obj\x01\x04", "an Avro file"),
        (MARKET.replace("4 4 2", "4 4 3"), "cannot be read"),
        (MARKET.replace("symmetric", "general").replace("4 4", "4 5"), "is square"),
        (MARKET.replace("4 4", "3000000000 3000000000"), "limit is 2,147,483,647"),
        ('[{"src": 1, "dst": 2}, {"src', "neither one JSON value"),
        ('{"0": [1, 2], "1": [2]}', "neither a list of rows"),
        ('{"src": 1, "dst": 2}\n{"src": 2, "d', "line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_cannot_be_read_is_explained(load, content, expected):
    message = load.refusal(content)
    assert "edges.data" in message and expected in message


def test_matrix_market_counts_from_one_and_keeps_isolated_nodes(load):
    graph = load(
        gzip.compress(MARKET.replace("\n", "\r\n").replace(" ", "\xa0", 1).encode()), edge={"weight": "weight"}
    )
    assert edges_of(graph) == {(2, 1): 0.5, (1, 2): 0.5, (3, 3): 2}
    assert graph.ids().to_pylist() == [1, 2, 3, 4]


def test_an_npz_brings_its_nodes(load):
    masks = {"train_masks": [[1, 0, 0, 0], [0, 1, 0, 0]], "val_masks": [[0, 1, 0, 0]] * 2, "test_mask": [0, 0, 1, 0]}
    graph = load(npz(edges=np.stack([SRC, DST], 1), x=np.eye(4), y=[[5], [6], [5], [6]], unused=[None], **masks))
    assert (set(edges_of(graph)), labels_of(graph)) == (PAIRS, [5, 6, 5, 6])
    assert np.array_equal(features_of(graph), np.eye(4))
    assert graph.splits().tolist() == [TRAIN, VAL, TEST, NO_SPLIT]


def test_an_npy_matrix_can_be_the_node_table(load):
    features = np.arange(6, dtype=np.float16).reshape(3, 2)
    assert np.array_equal(features_of(load(CSV, saved(lambda stream: np.save(stream, features)))), features)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["9007199254740993", "1"], [1, 9007199254740993]),
        (["18446744073709551617", "1"], ["1", "18446744073709551617"]),
        (['"2024-01-05"', '"2024-01-06"'], ["2024-01-05", "2024-01-06"]),
        (['"007"', "7"], ["007", "7"]),
    ],
)
def test_json_lines_keep_ids(load, values, expected):
    text = "".join(f'{{"to": {values[0]}, "from": {value}}}\n\n' for value in values)
    assert load(text).ids().to_pylist() == expected


def test_json_lines_may_leave_out_nulls(load):
    load.write("nodes/a.json", '{"id": 0, "features": [1, 2]}\n')
    load.write("nodes/b.json", '{"features": [3, 4.5], "id": 1}\n{"id": 2, "features": [5, 6], "label": "x"}\n')
    graph = load(CSV, load.folder / "nodes")
    assert (labels_of(graph), features_of(graph).tolist()) == ([None, None, "x"], [[1, 2], [3, 4.5], [5, 6]])


def test_sparks_layout(load):
    for name in ("_SUCCESS", ".part-0.parquet.crc", "_temporary/0/part-9.parquet"):
        load.write(f"nodes/{name}", "not data")
    load.write("nodes/label=a%2Fb/part-0.parquet", {"id": [2, 0], "size": [2.0, 0.0]})
    load.write("nodes/label=a%2Fb/part-1.parquet", {"other": pa.array([], pa.int8())})
    load.write("nodes/label=__HIVE_DEFAULT_PARTITION__/part-0.parquet", {"SIZE": [1], "id": [1]})
    graph = load(CSV, load.folder / "nodes")
    assert (labels_of(graph), features_of(graph).tolist()) == (["a/b", None, "a/b"], [[0], [1], [2]])

    (load.folder / "nodes/label=a%2Fb").rename(load.folder / "nodes/label=c")
    assert labels_of(load(CSV, load.folder / "nodes")) == ["c", None, "c"]
    load.write("nodes/_delta_log/0.json", "{}")
    assert "Delta" in load.refusal(CSV, load.folder / "nodes")


def test_patterns_links_and_parts_with_or_without_a_header(load):
    load.write("parts/e-0.csv", "")
    load.write("parts/e-1.csv", "to,from\nb,a\n")
    load.write("parts/e-2.csv", "d,c\n")
    (load.folder / "parts/e-3.csv").symlink_to(load.write("elsewhere", "FROM,TO\ne,f\n"))
    load.write("parts/notes.txt", "not data")
    assert set(edges_of(load(load.folder / "parts/e-*.csv"))) == {("a", "b"), ("c", "d"), ("e", "f")}
    assert "matches no data files" in load.refusal(load.folder / "parts/*.parquet")
    assert "notes.txt" in load.refusal(load.folder / "parts")
    load.write("parts/e-4.csv", "src,dst\ng,h\n")
    assert "need the same columns" in load.refusal(load.folder / "parts/e-*.csv")


def test_an_ogb_folder(load):
    files = {
        "raw/edge": "0,1\n0,2\n2,1\n",
        "raw/num-node-list": "4\n",
        "raw/num-edge-list": "3\n",
        "raw/node-feat": "0.5,1\n2,3\n4,5\n6,7\n",
        "raw/node-label": "3\n1\n3\nnan\n",
        "split/time/train": "2\n",
        "split/time/valid": "0\n",
        "split/time/test": "1\n3\n",
    }
    for name, text in files.items():
        load.write(f"ogbn/{name}.csv.gz", gzip.compress(text.encode()))
    graph = load(load.folder / "ogbn")
    assert (set(edges_of(graph)), labels_of(graph)) == (PAIRS, [3, 1, 3, None])
    assert (graph.splits().tolist(), features_of(graph)[0].tolist()) == ([VAL, TEST, TRAIN, NO_SPLIT], [0.5, 1])
    assert load(load.folder / "ogbn/raw").folder == graph.folder

    load.write("ogbn/raw/edge.csv.gz", gzip.compress(b"0,1\n"))
    assert "declares 3" in load.refusal(load.folder / "ogbn")


@pytest.mark.parametrize(
    ("edges", "nodes", "label", "counts"),
    [
        ("snap-as20graph/as20graph.txt", None, None, (6474, 26467, 1323, 16, 0)),
        ("linqs-cora/cora.cites", "linqs-cora/cora.content", -1, (2708, 5429, 0, 1433, 7)),
        ("mtx-ca-grqc/ca-GrQc.mtx", None, None, (5242, 28980, 12, 16, 0)),
        ("npz-csr-cora/cora.npz", None, None, (2708, 5429, 0, 1433, 7)),
        ("neo4j-gds-cora/*rels*", "neo4j-gds-cora/*nodes*", "subject", (2708, 5429, 0, 1433, 7)),
        ("ogbl-ddi", None, None, (4267, 1067911, 0, 16, 0)),
    ],
)
def test_published_files_give_their_true_counts(load, real_data, edges, nodes, label, counts):
    folder = real_data / "as-published"
    graph = load(folder / edges, nodes and folder / nodes, node={"label": label})
    loops = graph.report["edges"]["self_loops"]
    assert (graph.num_nodes, graph.num_edges, loops, graph.raw_width, len(graph.classes)) == counts
