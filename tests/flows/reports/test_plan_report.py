import pytest

from halograph.flows.reports.plan_report import label_of
from halograph.flows.run.plan_summary import TreeBranch


@pytest.mark.parametrize(
    ("bits", "text"),
    [(999_999_999.9, "1 Gbit/s"), (9.41e9, "9.41 Gbit/s"), (95.63e6, "95.6 Mbit/s"), (1e5, "0.1 Mbit/s")],
)
def test_a_links_rate_reads_as_people_write_it(bits, text):
    worker = TreeBranch(name="w0", bytes_per_second=None, share=1.0, used=True, children=[])
    branch = TreeBranch(name=None, bytes_per_second=bits / 8, share=1.0, used=True, children=[worker])
    assert label_of(branch) == f"linked at {text}: 100.0% of the nodes"
