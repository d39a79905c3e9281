"""Metrics, baselines and new links, against plain loops."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

from halograph.storage.assignment import HELD_OUT
from halograph.storage.graph import TEST, StoredGraph
from halograph.storage.link_predictions import best_scores, link_schema, write_embeddings
from halograph.storage.partition import PartitionedGraph
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.examples import link_scoring
from halograph.trainer.links import baselines, candidates, ranking, scorers, top_k
from halograph.trainer.links.link_set import LinkSet
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives._ranks import rank_metrics
from support.jobs import account_here, assign
from support.link_oracle import Oracle, predictions_of, scored, scoring_of
from support.pair_jobs import write_link_job
from support.ranks import on_ranks

NODES, WIDTH = 60, 8
ALONE = Transport(torch.device("cpu"), Events())


def write(folder, *, head=None, extra=(), precision="float64", **job):
    """Nodes 0 and 1 have held-out links only. `extra` are the tables that `target` names."""
    model, train = {"layers": 0, "link_head": head}, {"precision": precision, "epochs": 1}
    files = {"target": {key: f"{key}.parquet" for key in extra}} if extra else {}
    path = write_link_job(folder, nodes=NODES, model=model, train=train, **{"predict": {"top_k": 5}} | files | job)
    edges = pd.read_parquet(folder / "edges.parquet")
    edges.loc[edges.src.isin(["n0", "n1"]) | edges.dst.isin(["n0", "n1"]), "split"] = "test"
    edges.to_parquet(folder / "edges.parquet")
    return path


def write_tiny(folder):
    """Two destinations and one query, so that of three ranks one has no candidate and two have no query."""
    path = write(folder, two_sided=True)
    links = {"src": ["n0", "n2", "n4", "n4"], "dst": ["n1", "n3", "n1", "n3"], "split": ["train"] * 3 + ["val"]}
    pd.DataFrame(links).to_parquet(folder / "edges.parquet")
    return path


def write_given(folder, *, per_link, **job):
    """With negatives to rank against, and pairs to score."""
    path, draw = write(folder, extra=("negatives", "path"), **job), np.random.default_rng(0)
    edges = pd.read_parquet(folder / "edges.parquet")
    links = edges.drop(columns="split").rename(columns={"src": "pos_src", "dst": "pos_dst"})
    rows = links.loc[links.index.repeat(12)] if per_link else pd.DataFrame({"split": ["val", "test"] * 20})
    rows = rows.assign(**{end: draw.choice(edges[end], len(rows)) for end in ("src", "dst")})
    rows.to_parquet(folder / "negatives.parquet", index=False)
    rows[:30].filter(["src", "dst", "relation"]).assign(time=range(30)).to_parquet(folder / "path.parquet", index=False)
    return path


def embeddings():
    """Few distinct rows, so that many scores tie."""
    draw = np.random.default_rng(0)
    return draw.normal(size=(25, WIDTH))[draw.integers(25, size=NODES)]


def in_small_pieces(transport, assignments):
    """Only for a rank's own process, as it changes constants for good."""
    candidates.BLOCK_SCORES, candidates.LEAST_BLOCK_ROWS, candidates.LINKS_AT_ONCE = 1, 17, 100
    top_k.GROUP, top_k.QUERIES_AT_ONCE, ranking.SORTED_FROM = 2, 40, 3
    scorers.TILE_ELEMENTS, scorers.FETCHED_ELEMENTS, baselines.PATHS_AT_ONCE = 500, 2000, 500
    baselines.MOST_DENSE_COLUMNS = 5
    return [scored(transport, assignment, embeddings()) for assignment in assignments]


def spread(jobs, workers):
    assignments = [assign(job, workers, {"mapping.strategy": "random"}) for job in jobs]
    if workers == 1:
        return zip(assignments, (scored(ALONE, each, embeddings()) for each in assignments), strict=True)
    first, *others = on_ranks(workers, in_small_pieces, assignments)
    assert others == [first] * len(others)
    return zip(assignments, first, strict=True)


def as_rows(frame):
    return list(frame.itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    return [
        write(folder / "undirected", head="mlp"),
        write(folder / "directed", undirected=False),
        write(folder / "two-sided", two_sided=True, head="cosine", predict={"top_k": 40}),
        write(folder / "relations", relations=2, undirected=False),
        write(folder / "undirected relations", relations=2, head="distmult"),
        write_tiny(folder / "tiny"),
    ]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow), 3])
def test_metrics_baselines_and_new_links_are_those_of_plain_loops(jobs, workers):
    for job, (assignment, (account, rules)) in zip(jobs, spread(jobs, workers), strict=True):
        oracle = Oracle(assignment)
        model = oracle.model(embeddings())
        for title, split in HELD_OUT.items():
            assert getattr(account, title) == pytest.approx(oracle.metrics(model, split)), job
            assert rules["popularity"][title] == pytest.approx(oracle.metrics(oracle.popularity(), split)), job
            assert rules["adamic_adar"][title] == pytest.approx(oracle.metrics(oracle.adamic_adar(), split)), job
        assert as_rows(predictions_of(assignment)) == oracle.new_links(model), job
        assert account.search["method"] == "exact"


@pytest.mark.parametrize("workers", [1, 3])
def test_given_negatives_and_asked_pairs(tmp_path, workers):
    jobs = [
        write_given(tmp_path / "shared", per_link=False, head="mlp"),
        write_given(tmp_path / "own", per_link=True, two_sided=True),
        write_given(tmp_path / "relations", per_link=True, relations=2, undirected=False),
    ]
    for job, (assignment, (account, rules)) in zip(jobs, spread(jobs, workers), strict=True):
        oracle = Oracle(assignment)
        model, asked = oracle.model(embeddings()), oracle.graph.asked_pairs()
        assert account.ranking["against"] == "given negatives"
        assert account.test == pytest.approx(oracle.metrics_against(model, TEST)), job
        assert rules["adamic_adar"]["test"] == pytest.approx(oracle.metrics_against(oracle.adamic_adar(), TEST)), job
        found, wanted = predictions_of(assignment), pd.read_parquet(job.with_name("path.parquet"))
        assert list(found.columns) == [*wanted.columns, "score"] == link_schema(oracle.graph).names
        assert as_rows(found[wanted.columns]) == as_rows(wanted)
        np.testing.assert_allclose(found.score, model[asked.relation, asked.src, asked.dst], rtol=1e-6)


@pytest.mark.parametrize("per_link", [False, True])
def test_validation_against_given_negatives_embeds_only_their_ends_and_the_links(tmp_path, per_link):
    assignment = assign(write_given(tmp_path, per_link=per_link), 1)
    links, source = scoring_of(ALONE, assignment, embeddings())
    with patch.object(source, "embed", wraps=source.embed) as embed:
        found = links.validate(source, quick=False)
    assert found == links.score(assignment, source).val
    assert len(embed.call_args.args[0]) < NODES


@pytest.mark.parametrize("head", ["dot", "mlp"])
@pytest.mark.parametrize("given", [False, True])
def test_a_constant_model_scores_at_chance(tmp_path, head, given):
    options = {"head": head, "precision": "float32", "two_sided": True}
    job = write_given(tmp_path, per_link=False, **options) if given else write(tmp_path, **options)
    assignment = assign(job, 1, {"model.hidden": 50})
    rows = np.tile(np.random.default_rng(0).normal(size=50).astype(np.float32), (NODES, 1))
    account, _ = scored(ALONE, assignment, rows)
    oracle, zeros = Oracle(assignment), np.zeros((1, NODES, NODES))
    assert account.test == pytest.approx((oracle.metrics_against if given else oracle.metrics)(zeros, TEST))
    size = account.ranking["test"]["candidates"]
    assert 2 / (size + 1) - 1e-9 < account.test["mrr"] < 3 / size


def test_links_of_new_nodes_are_counted_and_scored_apart(jobs):
    assignment = assign(jobs[0], 1)
    account, rules = scored(ALONE, assignment, embeddings())
    oracle, counts, test = Oracle(assignment), account.ranking["test"], account.test
    new = sum(split == TEST and not {a, b} <= oracle.trained for a, _, b, split in oracle.links)
    assert 0 < counts["new"] == new < counts["held_out"] == counts["known"] + new
    assert test["mrr"] * counts["held_out"] == pytest.approx(
        test["known_mrr"] * counts["known"] + test["new_mrr"] * new
    )
    assert rules["adamic_adar"]["test"]["known_mrr"] > 2 * rules["adamic_adar"]["test"]["new_mrr"]
    assert [name for name in account.val if name.startswith(("new_", "known_"))] == []


def sampled(transport, assignment):
    link_scoring.QUICK, link_scoring.FULL = ranking.Budget(5 * NODES, 1), ranking.Budget(12 * NODES, 1)
    links, source = scoring_of(transport, assignment, embeddings())
    return links.validate(source, quick=True), links.validate(source, quick=False), links.score(assignment, source)


def test_a_sample_of_the_queries_is_the_same_on_any_workers(jobs):
    alone, shared = (on_ranks(n, sampled, assign(jobs[1], n, {"mapping.strategy": "random"}))[0] for n in (1, 2))
    quick, full, account = alone
    assert alone == shared
    assert quick != full == account.val
    assert 12 == account.ranking["val"]["ranked_queries"] < account.ranking["val"]["queries"]


def test_champion_and_challenger_are_ranked_on_the_same_queries_whatever_their_heads(jobs, monkeypatch):
    monkeypatch.setattr(link_scoring, "FULL", ranking.Budget(NODES * 10 / link_scoring.SHARE_FOR_NETWORKS, 1))
    network, dot = assign(jobs[0], 1), assign(jobs[0], 1, {"model.link_head": "dot", "train.seed": 5})
    first = account_here(network)
    second = account_here(dot, champion=network.model)
    assert second.champion_val == first.val
    assert (second.ranking, second.baselines) == (first.ranking, first.baselines)
    assert 10 == first.ranking["val"]["ranked_queries"] < account_here(dot).ranking["val"]["ranked_queries"]


def test_new_links_are_embedded_with_the_held_out_links_and_metrics_are_not(tmp_path):
    job = write_link_job(tmp_path, nodes=NODES, train={"epochs": 1, "precision": "float64"})
    assignment = assign(job, 1, embeddings=True)
    account, found = account_here(assignment), predictions_of(assignment)
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    write_embeddings(graph, parts, assignment.scores, tmp_path / "embeddings.parquet")
    table = pd.read_parquet(tmp_path / "embeddings.parquet")
    oracle = Oracle(assignment)
    model = oracle.model(np.stack(table.embedding))
    assert list(table.id) == graph.ids().to_pylist()
    assert as_rows(found) == oracle.new_links(model)
    assert list(best_scores(np.arange(NODES), parts, assignment.scores)) == list(found.score[found["rank"] == 1])
    assert account.test["mrr"] < oracle.metrics(model, TEST)["mrr"]

    pd.read_parquet(tmp_path / "edges.parquet").assign(split="train").to_parquet(tmp_path / "edges.parquet")
    all_known = replace(assign(job, 1), model=assignment.model, train=None)
    assert account_here(all_known).ranking is None
    assert as_rows(predictions_of(all_known)) == as_rows(found)
    account_here(all_known, only=(7, 3))
    assert as_rows(predictions_of(all_known)) == as_rows(found[found.src.isin(table.id[[3, 7]])])


def test_counting_on_a_device_agrees_with_counting_row_by_row():
    draw = np.random.default_rng(0)
    scores, rows = torch.from_numpy(draw.integers(9, size=(4, 30)).astype(np.float32)), np.repeat([0, 2, 3], [2, 40, 1])
    values = draw.integers(9, size=len(rows)).astype(np.float32)
    assert (ranking.count_on_device(scores, rows, values) == ranking.count_around(scores, rows, values)).all()


def test_what_is_shown_what_selects_and_which_champions_compare(jobs):
    plain, two_sided, related = (objective_of(assign(jobs[n], 1).card().target) for n in (0, 2, 3))
    metrics = dict.fromkeys(("mrr", "hits_at_10", "recall_at_7", "ndcg_at_7", "loss", "new_recall_at_7"), 0.5)
    assert [score.name for score in plain.shown_among(metrics)] == list(metrics)[:4]
    assert [each.selects_by(metrics).name for each in (plain, two_sided)] == ["mrr", "recall_at_7"]
    assert plain.unlike(two_sided) is None
    assert "without relations" in plain.unlike(related)


@pytest.mark.parametrize(("negatives", "published"), [("negatives", [28.34, 29.37]), ("hard_negatives", [8.42, 10.82])])
def test_the_published_heuristic_scores_of_heart_citeseer(real_data, tmp_path, negatives, published):
    folder = real_data / "tables" / "heart-citeseer"
    pd.read_parquet(folder / "paper.parquet", columns=["id"]).to_parquet(tmp_path / "ids.parquet")
    data = {"edges": {"path": str(folder / "cites.parquet")}, "nodes": {"path": "ids.parquet"}}
    job = write_link_job(tmp_path, data=data, target={"negatives": str(folder / f"{negatives}.parquet")})
    part = Part(assign(job, 1), ALONE)
    links = LinkSet(part)
    test = ranking.AgainstGiven(part, links, part.stored.given_negatives(TEST), TEST, link_scoring.FULL)
    weights = (lambda degrees: np.ones(len(degrees))), baselines.adamic_adar  # the first counts common neighbours
    rules = [baselines.Paths(part, links, candidates.Candidates(part, links), weigh) for weigh in weights]
    assert [round(100 * rank_metrics(test.ranks(rule), 10)["mrr"], 2) for rule in rules] == published
