"""What the commands of the emulated benchmarks have in common."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.clusters.emulation import Unavailable

GRAPHS = ("cora", "amazon-photo", "tolokers")


def parse_options(parser: argparse.ArgumentParser, workspace: str) -> argparse.Namespace:
    """The parser's own options, with `graphs` and `workspace` as absolute paths."""
    parser.add_argument("graphs", nargs="*", type=Path, help=f"default: {', '.join(GRAPHS)} in HALOGRAPH_DATA/graphs")
    parser.add_argument("--workspace", type=Path, default=Path(workspace))
    options = parser.parse_args()
    if not options.graphs and "HALOGRAPH_DATA" not in os.environ:
        parser.error("name the folders of some graphs, or set HALOGRAPH_DATA")
    options.graphs = options.graphs or [Path(os.environ["HALOGRAPH_DATA"], "graphs", name) for name in GRAPHS]
    options.graphs, options.workspace = [path.resolve() for path in options.graphs], options.workspace.resolve()
    return options


@contextmanager
def emulating() -> Iterator[ExitStack]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the emulation is taken down
    try:
        with ExitStack() as stack:
            yield stack
    except Unavailable as error:
        sys.exit(f"Cannot emulate a cluster: {error}")
