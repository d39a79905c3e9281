"""What is searched where the job says nothing else."""

from halograph.flows.tuning.dimensions import Choice, Dimension, Range
from halograph.storage.settings.job import MODEL_TYPES, Job

MOST_COST = 3.0  # a trial's predicted time over that of the job's own settings


def usual_space(job: Job, *, weighted: bool, is_wide: bool) -> dict[str, Dimension]:
    """By dotted key, around the job's own settings. `weighted` says whether the edges have weights.

    `is_wide` says whether `model.input_dropout` has any input to drop. If not, it only keeps dropout off the features.
    """
    model = job.model
    rate = min(max(job.train.lr, 0.001), 0.02)  # a rate far outside these is no guide to a good one
    space: dict[str, Dimension] = {
        "train.lr": Range(rate / 5, rate * 5, log=True),
        "train.weight_decay": Range(1e-6, 3e-3, log=True),
        "model.dropout": Range(0.0, 0.5),
    }
    if is_wide or model.input_dropout is None:
        space["model.input_dropout"] = Range(0.0, 0.9) if is_wide else Choice([None, 0.0])
    if job.train.warm_start:  # its weights fix the shape
        return space
    space["model.hidden"] = Choice(sorted({max(model.hidden // 2, 1), model.hidden, model.hidden * 2}))
    built_in = model.type in MODEL_TYPES
    if built_in:
        space["model.layers"] = Choice(list(range(max(model.layers - 1, 1), model.layers + 3)))
    if built_in and not weighted:  # only gcn heeds weights
        space["model.type"] = Choice(sorted({"sage", "gcn", "gat", model.type}))
    if built_in or model.head:
        space["model.label_inputs"] = Choice([False, True])
    return space
