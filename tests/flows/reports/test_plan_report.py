from dataclasses import replace
from xml.etree import ElementTree

import pytest

from halograph.flows.reports.plan_picture import plan_svg
from halograph.flows.reports.plan_report import epoch_bars, label_of, outcome_markdown, plan_markdown, print_plan
from halograph.flows.run.plan_summary import PairSteps, TreeBranch, shares_at_owner
from halograph.flows.run.result import GraphCounts, TrainingSummary
from halograph.storage.quoting import for_line
from halograph.storage.routes import LayerRoutes, Routes
from halograph.tasks.map.forecast import Rival
from support.awkward import AWKWARD, rendered
from support.plans import plan_for

GRAPH = GraphCounts(700, 5000, 12, 3)


@pytest.mark.parametrize(
    ("bits", "text"),
    [(999_999_999.9, "1 Gbit/s"), (9.41e9, "9.41 Gbit/s"), (95.63e6, "95.6 Mbit/s"), (1e5, "0.1 Mbit/s")],
)
def test_a_links_rate_reads_as_people_write_it(bits, text):
    worker = TreeBranch(name="w0", bytes_per_second=None, share=1.0, used=True, children=[])
    branch = TreeBranch(name=None, bytes_per_second=bits / 8, share=1.0, used=True, children=[worker])
    assert label_of(branch) == f"linked at {text}: 100.0% of the nodes"


def test_a_plan_is_never_listed_as_slower_than_itself():
    def rivals(*arguments):
        return [name for name, _, _ in epoch_bars(plan_for(*arguments))[1:]]

    assert rivals("ab") == ["proportional", "one worker"]
    assert rivals("ab", ["relay"]) == ["equal, without migration", "proportional, without migration", "one worker"]
    assert rivals("a") == []


def test_only_a_plan_for_pairs_has_steps_and_vectors():
    nodes = plan_for("ab")
    links = replace(nodes, steps=PairSteps("links", 8, 1500, 256, True), vector_bytes=10**6)
    assert links.to_json().keys() - nodes.to_json().keys() == {"steps", "vector_bytes"}
    text = plan_markdown(GRAPH, links)
    assert "8 steps of 1,500 links and 256 shared negatives" in text and "1.00 MB with optimiser state" in text
    assert f"training graph, which gives the workers {sum(each.edges for each in links.workers):,} edges" in text
    assert "steps of" not in plan_markdown(GRAPH, nodes) and "Messages" not in plan_markdown(GRAPH, nodes)


def test_a_faster_rival_is_explained():
    lines = plan_markdown(GRAPH, replace(plan_for("ab"), alternatives={"one worker": Rival(0.5, True)})).splitlines()
    assert lines[-1] == "| one worker | 0.5 s | 0.50x | faster: see --workers and mapping.strategy |"


def test_the_outcome_has_units_and_the_errors_that_mlflow_has():
    lines = outcome_markdown(plan_for("ab"), TrainingSummary([1.0], 1, 0.8, 410_000, 0.5)).splitlines()
    assert lines[-3:] == [
        "| time of an epoch | 1 s | 0.8 s | +25% |",
        "| traffic in an epoch | 369.0 kB | 410.0 kB | -10% |",
        "| cache hit rate | 60% | 50% | +10% |",
    ]


def test_workers_names_stay_text_in_markdown_in_the_picture_and_on_the_terminal(capsys):
    plan, shown = plan_for(AWKWARD), [for_line(name) for name in AWKWARD]
    awkward, ordinary = (rendered(plan_markdown(GRAPH, each)) for each in (plan, plan_for("abcdefg")))
    assert [tag for tag, _ in awkward] == [tag for tag, _ in ordinary]
    assert {("td", name) for name in shown} <= set(awkward)

    tree = {f"{name}: 14.3% of the nodes" for name in shown}
    assert tree <= {element.text for element in ElementTree.fromstring(plan_svg(plan)).iter()}
    print_plan(GRAPH, plan)
    assert tree <= {line.strip() for line in capsys.readouterr().out.splitlines()}


def test_the_plan_says_who_computes_each_layer_and_how_the_features_are_held():
    plain = plan_for(["a", "b", "c"])
    inside, between = frozenset({(0, 0)}), frozenset({(0, 1), (1, 0)})
    routes = Routes((0, 0, 1), (LayerRoutes(at_owner=inside | between), LayerRoutes(at_owner=inside), LayerRoutes()))
    plan = replace(plain, at_owner=shares_at_owner(routes), compact_share=0.031, mapped=["b", "c"])
    text = plan_markdown(GRAPH, plan)
    assert "layer 1 on all links, layer 2 on 33% of the links" in text
    assert "compact, in 3.1% of their dense bytes; mapped from a file on b, c" in text
    assert shares_at_owner(Routes.direct(3, 3)) == []
    assert "At owners" not in plan_markdown(GRAPH, plain) and "mapped" not in plain.to_json()
