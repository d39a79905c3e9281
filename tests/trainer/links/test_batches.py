"""What a step on links makes of its draws."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

from halograph.storage.graph import TRAIN
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.examples.links import LinkExamples
from halograph.trainer.work import prepare
from support.jobs import assign
from support.pair_jobs import write_link_job


def part_of(job):
    return Part(assign(job, 1), Transport(torch.device("cpu"), Events()))


@pytest.mark.parametrize("options", [{}, {"undirected": False}, {"relations": 3, "undirected": False}], ids=str)
def test_listwise_shares_the_target_among_known_answers_and_drops_a_source_that_cannot_answer(tmp_path, options):
    train = {"loss": "listwise", "negatives": 12, "precision": "float64"}
    part = part_of(write_link_job(tmp_path, nodes=40, train=train, **options))
    model, mode = prepare(part.assignment, part.assignment.train, part)
    step, relations = next(mode.steps(0)), len(part.stored.relations)
    batch, head, links = step.batch, model.task_head, part.pairs[part.stored.splits() == TRAIN]
    true = set(zip(links.src, links.relation, links.dst, strict=True))
    if relations or part.stored.undirected:
        true |= set(zip(links.dst, links.relation + relations, links.src, strict=True))

    expected, shared, own = [], 0, 0
    for chunk, query in zip(*np.nonzero(batch.weights), strict=True):
        source, relation = batch.sources[chunk, query], batch.relations[chunk, query]
        drawn = [place for place in batch.negatives[chunk] if relations or place != source]
        listed = [batch.answers[chunk, query], *drawn]
        is_right = [(batch.wanted[source], relation, node) in true for node in batch.wanted[listed]]
        row = 1 + 2 * (relation % relations) + relation // relations if relations else 0
        asked = head.queries(step.embeddings[source, None], torch.tensor([row]))
        expected.append(-head.pairs(asked, step.embeddings[listed]).log_softmax(0)[is_right].mean())
        shared, own = shared + (sum(is_right) > 1), own + (source in batch.negatives[chunk])
    assert shared and own  # or these draws would not show both rules
    loss, _ = LinkExamples(model, part).loss(batch, step.embeddings)
    torch.testing.assert_close(loss, torch.stack(expected).mean())


def test_a_few_products_with_all_the_links_do_not_cost_each_chunk_the_whole_graph(tmp_path):
    job, users = write_link_job(tmp_path, features=False, undirected=False, train={"mask_batch": False}), 4000
    pd.DataFrame({"id": range(users + 20)}).to_parquet(tmp_path / "nodes.parquet")
    edges = {"src": range(users), "dst": users + np.arange(users) % 20, "split": "train"}
    pd.DataFrame(edges).to_parquet(tmp_path / "edges.parquet")
    part = part_of(job)
    schedule = LinkExamples.schedule(part, part.assignment.train, whole=True)
    tracemalloc.start()
    batch = schedule.batch(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(batch.left_out) == batch.sources.size
    assert peak < 8 * len(batch.sources) * users  # one number for every link in every chunk
