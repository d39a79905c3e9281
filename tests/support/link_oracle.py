"""Ranking and recommending in plain loops over stored indices, and the ranks' own on embeddings that a test fixes."""

import math
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import torch

from halograph.storage.assignment import HELD_OUT
from halograph.storage.graph import NO_SPLIT, TRAIN, StoredGraph
from halograph.storage.link_predictions import write_link_predictions
from halograph.storage.partition import PartitionedGraph
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.link_scoring import LinkScoring
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._links import LinkRecipe


class FixedEmbeddings:
    def __init__(self, part, rows):
        self._part, self._rows = part, torch.from_numpy(rows)

    def embed(self, targets):
        yield self._rows[self._part.nodes[targets].astype(np.int64)]


def scoring_of(transport, assignment, rows):
    """For a model without layers, at its initial weights. `rows` go by stored index."""
    part = Part(assignment, transport)
    return LinkScoring(Model(assignment.card(), transport.device), part), FixedEmbeddings(part, rows)


def scored(transport, assignment, rows):
    """The account, and the baselines."""
    scoring, source = scoring_of(transport, assignment, rows)
    return scoring.score(assignment, source), scoring.baselines(HELD_OUT)


def predictions_of(assignment):
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    write_link_predictions(graph, parts, assignment.scores, assignment.scores / "predictions.parquet")
    return pq.read_table(assignment.scores / "predictions.parquet").to_pandas()


class Oracle:
    """A table of scores is [relations and their reverses, sources, destinations]."""

    def __init__(self, assignment):
        self.graph = graph = StoredGraph.open(assignment.graph)
        self._card, self._top_k, pairs = assignment.card(), assignment.top_k, graph.pairs()
        columns = pairs.src, pairs.relation, pairs.dst, graph.splits()
        self.links = list(zip(*(column.tolist() for column in columns), strict=True))
        self.relations, everyone = max(len(graph.relations), 1), range(graph.num_nodes)
        self.sources = sorted(set(pairs.src.tolist())) if graph.two_sided else everyone
        self.candidates = sorted(set(pairs.dst.tolist())) if graph.two_sided else everyone
        self.trained = {node for a, _, b, split in self.links if split == TRAIN for node in (a, b)}
        self.answers = defaultdict(dict)  # by query, each answer's split
        for a, relation, b, split in self.links:
            self.answers[a, relation][b] = split
            if not graph.two_sided and (graph.undirected or graph.relations):
                self.answers[b, relation + (0 if graph.undirected else self.relations)][a] = split

    @torch.no_grad()
    def model(self, rows):
        model = Model(self._card, torch.device("cpu"))
        head, finished = model.task_head, model.outputs(torch.from_numpy(rows))
        relation_rows = LinkRecipe.of(self._card.target).relation_rows(self.graph)
        queries = [head.queries(finished, torch.full((len(rows),), row)) for row in relation_rows]
        return torch.stack([head.table(each, finished) for each in queries]).float().numpy()

    def popularity(self):
        counts = np.zeros((2 * self.relations, self.graph.num_nodes, self.graph.num_nodes))
        for (asking, relation), answers in self.answers.items():
            for node, split in answers.items():
                ends = 2 if self.graph.undirected and node == asking else 1  # as in a degree
                counts[relation, :, node] += ends * (split == TRAIN)
        return counts

    def adamic_adar(self):
        held_out = {frozenset((a, b)) for a, _, b, split in self.links if split > TRAIN}
        linked = np.zeros((self.graph.num_nodes,) * 2)
        for a, _, b, split in self.links:
            if split == TRAIN and a != b and frozenset((a, b)) not in held_out:
                linked[a, b] = linked[b, a] = 1
        hop = np.diag([1 / math.log(degree) if degree > 1 else 0 for degree in linked.sum(1)]) @ linked
        scores = linked @ hop @ hop if self.graph.two_sided else linked @ hop
        return np.stack([scores.astype(np.float32)] * 2 * self.relations)

    def metrics(self, table, split):
        found = []
        for (node, relation), answers in self.answers.items():
            scores = table[relation, node]
            allowed = [x for x in self.candidates if x != node or self.graph.relations]
            wrong = [x for x in allowed if x not in answers]
            offered = [x for x in allowed if x not in answers or (answers[x] != NO_SPLIT and answers[x] >= split)]
            for answer in (x for x in answers if answers[x] == split):
                others = scores[[x for x in offered if x != answer]]
                is_new = not {node, answer} <= self.trained
                found.append(((node, relation), is_new, *self._fare(scores[answer], scores[wrong], others)))
        return self._summary(found)

    def metrics_against(self, table, split):
        """With given negatives."""
        given, found = self.graph.given_negatives(split), []
        negatives = table[given.pairs.relation, given.pairs.src, given.pairs.dst]
        for place, (a, relation, b, its_split) in enumerate(self.links):
            if its_split == split:
                wrong = negatives if given.link is None else negatives[given.link == place]
                found.append((place, not {a, b} <= self.trained, *self._fare(table[relation, a, b], wrong, wrong)))
        return self._summary(found)

    def new_links(self, table):
        """(src, dst, [relation,] rank, score) in the user's terms."""
        ids, keys, rows = self.graph.ids().to_pylist(), self.graph.keys(), []
        for node in self.sources:
            offers = [
                (-table[relation, node, x], keys[x], relation, x)
                for relation in range(self.relations)
                for x in self.candidates
                if x != node and x not in self.answers.get((node, relation), ())
            ]
            for rank, (score, _, relation, x) in enumerate(sorted(offers)[: self._top_k], start=1):
                rows.append((ids[node], ids[x], *self.graph.relations[relation : relation + 1], rank, -score))
        return rows

    def _fare(self, score, wrong, offered):
        """The mean rank, and the chance and discounted gain of being in the top K."""
        places = range(1 + np.sum(offered > score), 2 + np.sum(offered >= score))
        gains = [1 / math.log2(place + 1) for place in places if place <= self._top_k]
        rank = 1 + (np.sum(wrong > score) + np.sum(wrong >= score)) / 2
        return rank, len(gains) / len(places), sum(gains) / len(places)

    def _summary(self, found):
        if not found:
            return {}
        metrics, k = {"loss": np.mean([math.log(rank) for _, _, rank, _, _ in found])}, self._top_k
        kinds = {"": (False, True)} | ({"known_": (False,), "new_": (True,)} if any(x[1] for x in found) else {})
        for prefix, wanted in kinds.items():
            by_query, ranks = defaultdict(list), []
            for query, is_new, rank, hit, gain in found:
                if is_new in wanted:
                    by_query[query].append((hit, gain))
                    ranks.append(rank)
            if ranks:
                ideal = [sum(1 / math.log2(i + 2) for i in range(min(len(x), k))) for x in by_query.values()]
                metrics[f"{prefix}mrr"] = np.mean(1 / np.array(ranks))
                metrics[f"{prefix}hits_at_10"] = np.mean(np.array(ranks) <= 10)
                metrics[f"{prefix}recall_at_{k}"] = np.mean([np.mean(x, 0)[0] for x in by_query.values()])
                metrics[f"{prefix}ndcg_at_{k}"] = np.mean(
                    np.array([np.sum(x, 0)[1] for x in by_query.values()]) / ideal
                )
        return metrics
