"""A few numbers for each node in place of thousands of inputs, such as words. Trees are slow and weak on those."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Rows = NDArray[np.float32]

COMPONENTS = 32
SELECTED = 16
FOLDS = 5
_DENSE_SHARE, _DENSE_WIDTH = 0.1, 2048  # a direct solver is the faster above that share of values, up to that width


@dataclass(frozen=True)
class Summary:
    """The inputs that go most with the labels, the leading components of all, and a linear model's scores."""

    selected: NDArray[np.int64]
    components: Rows  # [inputs, components]
    weights: Rows  # [folds, inputs, labels]; each model was fitted without the nodes of its fold
    intercepts: Rows  # [folds, labels]

    @classmethod
    def fit(cls, rows: sparse.csr_array, labels: Rows, folds: NDArray[np.int64]) -> Self:
        """From training nodes: their inputs, their labels as numbers, and the fold of each."""
        from sklearn.linear_model import Ridge
        from sklearn.utils.extmath import randomized_svd

        rows = rows.astype(np.float64)
        variance = np.maximum(rows.power(2).mean(axis=0) - np.square(rows.mean(axis=0)), 0)
        scale = _scale(rows, variance)
        scaled: Any = rows @ sparse.diags_array(scale)
        if rows.nnz > _DENSE_SHARE * np.prod(rows.shape) and rows.shape[1] <= _DENSE_WIDTH:
            scaled = scaled.toarray()
        components = randomized_svd(scaled, min(COMPONENTS, *rows.shape), n_iter=4, random_state=0)[2].T

        weights = np.zeros((FOLDS, rows.shape[1], labels.shape[1]))
        intercepts = np.zeros((FOLDS, labels.shape[1]))
        for fold in range(FOLDS):
            if (others := folds != fold).any():
                ridge = Ridge(tol=1e-2, max_iter=50).fit(scaled[others], labels[others].astype(np.float64))
                weights[fold], intercepts[fold] = ridge.coef_.reshape(labels.shape[1], -1).T, ridge.intercept_

        covariance = np.abs(rows.T @ (labels - labels.mean(axis=0))).max(axis=1)
        relevance = covariance / np.sqrt(np.where(variance > 0, variance, np.inf))
        return cls(
            np.argsort(-relevance, kind="stable")[:SELECTED],
            (components * scale[:, None]).astype(np.float32),
            (weights * scale[:, None]).astype(np.float32),
            intercepts.astype(np.float32),
        )

    def features(self, rows: Rows) -> Rows:
        return np.hstack([rows[:, self.selected], rows @ self.components])

    def scores(self, rows: Rows, folds: NDArray[np.int64]) -> Rows:
        """A training node is scored by the model that never saw it. Any other has fold -1, and gets their mean."""
        by_fold = np.tensordot(rows, self.weights, (1, 1)) + self.intercepts  # [nodes, folds, labels]
        return np.where(folds[:, None] < 0, by_fold.mean(axis=1), by_fold[np.arange(len(rows)), folds])


def _scale(rows: sparse.csr_array, variance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Weighs inputs that are mostly zero as TF-IDF does, and others equally. The variances then add up to 1."""
    present = np.bincount(rows.indices, minlength=rows.shape[1])
    share = (present + 1) / (rows.shape[0] + 1)
    size = np.sqrt(np.where(share > 0.5, variance, rows.power(2).sum(axis=0) / np.maximum(present, 1)))
    scale = (1 - np.log(share)) / np.where(size > 0, size, np.inf)
    return scale / (np.sqrt(variance @ np.square(scale)) or 1)
