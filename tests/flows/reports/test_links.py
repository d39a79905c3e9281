"""How a link job's result reads."""

from types import SimpleNamespace

from halograph.flows.reports.summary import print_summary, result_markdown, score_list
from halograph.flows.run.comparison import Comparison
from halograph.flows.run.result import Evaluation, GraphCounts, Outcome, Result
from halograph.storage.assignment import Account
from halograph.trainer.objectives.base import Score
from support.plans import plan_for

MRR = Score("mrr", "MRR")
RANKING = {
    "against": "all nodes",
    "val": {"held_out": 1200, "known": 1199, "new": 1, "queries": 2400, "ranked_queries": 2400},
    "test": {"held_out": 9000, "known": 9000, "new": 0, "queries": 18000, "ranked_queries": 5000},
}
SEARCH = {"method": "approximate", "sources": 70, "candidates": 80, "top_k": 5, "recall": 0.875, "recall_sources": 10}


def test_every_report_has_the_protocol_the_new_nodes_and_the_recall_of_the_index(capsys, tmp_path):
    val = {"mrr": 0.5, "known_mrr": 0.6, "new_mrr": 0.125}
    objective = SimpleNamespace(shown_among=lambda _: (MRR,), selects_by=lambda _: MRR, threshold=None, unit="links")
    evaluation = Evaluation.of(Account(val=val, test={"mrr": 0.4}, ranking=RANKING, search=SEARCH), objective)
    outcome = Outcome(GraphCounts(80, 400, 0, 0), plan_for("a"), evaluation, embeddings="there")
    result = Result(**vars(outcome), stages={}, warnings=[], tracking_uri="", mlflow_run_id=None)
    print_summary(result, tmp_path, {})
    for text in (capsys.readouterr().out, result_markdown(result), score_list(evaluation)):
        text = text.replace("\\", "")
        assert "validation mrr 0.1250 on their 1 link, and 0.6000 on the others" in text
        assert "1,200 validation links and 9,000 test links (5,000 of their 18,000 queries), against all nodes" in text
        assert "found 87.5% of them" in text
    stored = result.to_json()
    assert (stored["ranking"], stored["search"], stored["embeddings"]) == (RANKING, SEARCH, "there")
    assert stored["metrics"]["val_new_mrr"] == 0.125


def test_a_link_model_is_weak_if_a_heuristic_beats_it():
    def loses(mrr):
        return Comparison.of(MRR, {"mrr": mrr}, {"popularity": {"mrr": 0.1}, "adamic_adar": {"mrr": 0.3}}, 100).loses

    assert loses(0.2) == "its validation MRR is 0.2000, against 0.3000 for Adamic-Adar"
    assert loses(0.3) is None
