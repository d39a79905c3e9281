"""Which format a file has. The content says; the name never does."""

import json
import re

from halograph.storage.errors import InputError
from halograph.storage.text import detect_encoding
from halograph.tasks.ingest.readers import dgl_graphs
from halograph.tasks.ingest.readers.files import InputFile, open_bytes

_HEAD_BYTES = 16 << 10
_BINARY = {
    "parquet": rb"PAR1(?![ -~\t]*[\r\n])",  # PAR1 is also a gene
    "orc": rb"(?s)ORC.{0,40}[\x00-\x08]",  # text may start with ORCID
    "arrow": rb"ARROW1\x00\x00|\xff\xff\xff\xff",
    "feather 1": rb"FEA1\x00",
    "npz": rb"PK\x03\x04",
    "npy": rb"\x93NUMPY",
    "dgl": re.escape(dgl_graphs.MAGIC),
}
_UNREAD_BINARY = {
    "a pickle, which could run code when loaded": rb"\x80[\x02-\x05]",
    "an Avro file": rb"Obj\x01",
    "a SQLite database": rb"SQLite format",
    "a DuckDB database": rb"(?s).{8}DUCK\x40",
    "an HDF5 file": rb"\x89HDF",
    "a MATLAB file": rb"MATLAB \d\.\d MAT-file",
    "a Stata file": rb"<stata_dta>",
    "an R data file": rb"RD[XA][23]\n|X\n\x00\x00\x00[\x02\x03]",
    "a Hadoop sequence file": rb"SEQ[\x04-\x06]",
    "a graph-tool file": rb"\xe2\x9b\xbe gt",
    "a spreadsheet": rb"\xd0\xcf\x11\xe0",
    "a tar archive": rb"(?s).{257}ustar(\x00|  \x00)",
    "a 7z or RAR archive": rb"7z\xbc\xaf|Rar!\x1a",
    "compressed with Snappy": rb"\xff\x06\x00\x00sNaPpY",
    "compressed with zlib, which Spark and Snowflake call deflate": rb"\x78[\x9c\xda]",
    "a Git LFS pointer, not the data": rb"version https://git-lfs",
}
_XML_PROLOGUE = r"(?s:<\?.*?\?>\s*|<!--.*?-->\s*|<!DOCTYPE[^>\[]*(?:\[.*?\]\s*)?>\s*)*+"
_TEXT = {
    "mtx": r"(?i)%%matrixmarket",
    "graphml": rf"{_XML_PROLOGUE}<graphml\b",
    "gexf": rf"{_XML_PROLOGUE}<gexf\b",
    "gml": r'(?:#.*\n\s*|(?:Creator|Version|Title)\s+(?:"[^"]*"|\S+)\s+)*+graph\s*\[',
    "pajek": r"(?i)(?:%.*\n\s*)*+\*(?:network\b|vertices\s+\d)",
    "leda": r"(?:#.*\n\s*)*+LEDA\.GRAPH",
    "graph6": r">>(?:graph|sparse)6<<",
    "adjacency list": r"#.*\n# GMT \w{3} \w{3} .*\n#",  # the heading that networkx writes
    "edge list with attributes": r"(?:\S+ \S+ \{\}\n)*+\S+ \S+ \{'",
}
_UNREAD_TEXT = {
    "XML or HTML, but neither GraphML nor GEXF": r"(?i)<(\?xml|!doctype|html)",
    "in Graphviz's DOT language": r'(?i)(?://.*\n\s*)*+(strict\s+)?(di)?graph\s*("[^"]*"|\w+)?\s*\{',
    "text within a Markdown code fence": r"```\w*\n",
    "JSON with comments": r'(?://.*\n\s*)++(\[\s*)?\{\s*"',
    "a GDF file": r"(?i)nodedef>",
    "a UCINET DL file": r"(?i)dl[\s,]+(n|nr|nm|format)\s*=",
    "a DIMACS graph": r"(?:c(?: .*)?\n)*+p (edge|col|sp|max|min) \d+ \d+",
    "a Tulip file": r"\(tlp\b",
    "RDF in Turtle": r"@(prefix|base) ",
    "in Trivial Graph Format": r"1(?: .*)?\n2(?: .*)?\n(?:\d+(?: .*)?\n)*+#\n\d+ \d+",
    "an LGL file": r"(?:# \S+\n(?:[^#\s]\S*(?: \S+)?\n)++){2}# \S+\n(?:# \S+\n)*+[^#\s]\S*(?: \d+\.\d+)?\n",
    "GraphSON, which nests edges inside their nodes": r'\{"id":.*"(outE|inE)":\s*\{',
}
_GRAPH_KEYS = r'"(nodes|links|edges|adjacency|elements)"\s*:\s*[\[{]|"multigraph"\s*:'
_TABLE_KEYS = r'\{\s*"[^"]*"\s*:\s*[\[{]'  # columns, where a row would start with a single value


def format_of(file: InputFile, encoding: str | None) -> str:
    """Refuses a format that Halograph knows but does not read."""
    with open_bytes(file) as (stream, _):
        head = stream.read(_HEAD_BYTES)
    text = head.decode(encoding or detect_encoding(head), errors="ignore").lstrip("\ufeff \t\r\n")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    if kind := next((kind for kind, form in _BINARY.items() if re.match(form, head)), None):
        return kind
    unread = [what for what, form in _UNREAD_BINARY.items() if re.match(form, head)]
    if kind := next((kind for kind, form in _TEXT.items() if not unread and re.match(form, text)), None):
        return kind
    if unread := unread or [what for what, form in _UNREAD_TEXT.items() if re.match(form, text)]:
        raise InputError(f"{file.name} is {unread[0]}. Halograph does not read that; export it as CSV or Parquet.")
    return _kind_of_json(file, text) if re.match(r'\{\s*["}]|\[\s*[\[{]', text) else "text"


def _kind_of_json(file: InputFile, head: str) -> str:
    if head.startswith("["):
        return "json table"
    is_graph = re.search(_GRAPH_KEYS, head)
    first_line, line_ends, _ = head.partition("\n")
    spread = line_ends and first_line.rstrip().endswith(("{", "[", ","))
    if spread or ((is_graph or (re.match(_TABLE_KEYS, head) and not _is_row(first_line))) and _has_one_line(file)):
        return "json graph" if is_graph else "json table"
    return "json lines"


def _is_row(line: str) -> bool:
    try:
        return not all(isinstance(value, list | dict) for value in json.loads(line).values())
    except (ValueError, RecursionError):
        return False


def _has_one_line(file: InputFile) -> bool:
    blanks, started, ended = b" \t\r\n\0", False, False
    with open_bytes(file) as (stream, _):
        while block := stream.read(1 << 20):
            block = block if started else block.lstrip(blanks)
            if (ended and block.strip(blanks)) or b"\n" in block.rstrip(blanks):
                return False
            started, ended = started or bool(block), ended or b"\n" in block
    return True
