"""The label, the task that it implies, the split and the features."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.storage.pairs import Unit
from halograph.storage.settings.data import TEXT_WIDTH, NodeSettings
from halograph.storage.settings.job import Job
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import looks_numeric, node_columns, one_column
from halograph.tasks.ingest.labels.guess import LabelGuess, are_too_many, guess_labels
from halograph.tasks.ingest.readers.tables import NODES, TARGET
from halograph.tasks.ingest.survey.column_kinds import DATES, TAGS, TEXT, UNCLEAR_DATES, kind_of
from halograph.tasks.ingest.survey.proposal import GUESS, SCALING, Choices, Proposal
from halograph.tasks.ingest.survey.samples import Sample, is_unique, share
from halograph.tasks.ingest.values import NUMBER, fits, is_list, is_text, without_gaps
from halograph.trainer.objectives import example_unit, label_kinds, objective_types

_FEW_VALUES = 100
_FEW_CODES = 10
_ENOUGH_ROWS = 20  # among fewer, any numbers may happen to count up
_SURE_LABEL = re.compile(r"y|.*(labels?|class|classes|target)")
_LIKELY_LABEL = re.compile(r"categor(y|ies)|subject|topics?|genres?|group|community|outcome|.*(fraud|churn).*")
_PLAIN_LABEL = re.compile(r"labels?|target|(is|has|will)?(churn(ed)?|fraud)")
_FLAG = re.compile(r"is[\W_A-Z].*")
_CODE = re.compile(r".*(zip|zipcode|postcode|postalcode|fips|phone|phonenumber)")
_TEXT_VALUES = 1 << 29  # in the inputs of all nodes together, which is 2 GB
_LEAST_TEXT_WIDTH = 128
_KIND_REMARKS = {
    TEXT: "free text, as counts of its frequent terms",
    TAGS: "any number of values a node",
    DATES: "as a trend, and a time of year, week and day",
}
_WITHOUT_LABELS = "None suits this task. To learn which links are missing, give --task link_prediction."
_MASKS = tuple(name for known in names.MASKS for name in known)


def propose_label(proposal: Proposal, sample: Sample, node_id: str, choices: Choices) -> str | None:
    """Set the label of the node or target table, with its task and split, and return its column."""
    label, guess = choose_label(proposal, sample, node_id, choices)
    if label is not None:
        propose_split(proposal, sample, label, has_classes=guess is None or guess.classes > 0)
    return label


def choose_label(
    proposal: Proposal, sample: Sample, node_id: str | None, choices: Choices
) -> tuple[str | None, LabelGuess | None]:
    """Set the label, and the task if none was chosen. A table of pairs has no `node_id`, and must have a label."""
    key, table = sample.table.key, sample.table
    kinds = label_kinds(choices.task) if choices.task else None
    free = [name for name in sample.values if name != node_id and names.plain(name) not in (*names.SPLITS, *_MASKS)]
    if choices.label is not None:
        label: str | None = one_column(table, choices.label, "label", "Correct --label.")
        guess = _check_chosen(sample, str(label), node_id, choices)
    else:
        label, guess = _find_label(sample, free, kinds)
    if label is None:
        possible = [name for name in _data_columns(sample, free)[-50:] if _guess(sample, name, kinds)]
        others = names.listing([sample.reference(name) for name in possible], 5)
        if key != NODES or (choices.task and others):
            advice = "Check the order of the files." if key == TARGET else _WITHOUT_LABELS
            advice = f"Name one with --label, such as {others}." if others else advice
            raise InputError(f"It is unclear which column of {table.name} holds the labels. {advice}")
        advice = f"; it could be {others}" if others else ""
        proposal.set(f"{key}.label", None, f"none was found: `run` needs one, and `plan` does not{advice}")
        return None, None

    sure = choices.label is not None or names.plain(label) in names.LABELS
    remarks = [] if sure else [GUESS]
    remarks += [guess.holds] if guess and sample.is_whole else []
    proposal.set(f"{key}.label", sample.reference(label), "; ".join(remarks))
    if guess:
        for setting, value in guess.settings.items():
            proposal.set(f"{key}.{setting}", value, GUESS)
        if choices.task is None and guess.kind not in label_kinds(Job.task):
            task = task_for(guess.kind, example_unit(Job.task))
            proposal.set("task", task, f"{GUESS}; {label!r} holds {guess.holds}")
    return label, guess


def is_label_name(name: str) -> bool:
    """Among many tables, a `class` or a `category` is too common to mean that."""
    return _PLAIN_LABEL.fullmatch(names.plain(name)) is not None


def task_for(label_kind: str, unit: Unit) -> str:
    return next(kind.task for kind in objective_types() if (kind.label_kind, kind.unit) == (label_kind, unit))


def propose_split(proposal: Proposal, sample: Sample, label: str, has_classes: bool) -> None:
    key, shares = sample.table.key, list(NodeSettings.split_shares)
    times = [name for name in sample.named(names.TIMES) if name != label] if key == TARGET else []
    if splits := sample.named(names.SPLITS):
        proposal.set(f"{key}.split", splits[0])
    elif times:
        proposal.set(f"{key}.split_shares", shares, f"train, val and test, from the oldest {times[0]!r} to the newest")
    elif key == TARGET or not sample.named(names.MASKS[0]):
        proposal.set(f"{key}.split_shares", shares, "train, val and test, by a hash of the id")
        if has_classes:
            proposal.set(f"{key}.stratify", True, "small classes reach every split")


def _guess(sample: Sample, name: str, kinds: tuple[str, ...] | None) -> LabelGuess | None:
    """The likeliest reading that the task allows."""
    return next((guess for guess in guess_labels(sample.piece(name)) if kinds is None or guess.kind in kinds), None)


def _check_chosen(sample: Sample, label: str, node_id: str | None, choices: Choices) -> LabelGuess | None:
    kinds = label_kinds(choices.task) if choices.task else None
    where = f"--label names {label!r} of {sample.table.name}"
    if label == node_id:
        raise InputError(f"{where}, which holds the node ids. Name another column.")
    if label not in sample.values:
        raise InputError(f"{where}, which is an edge's end. Name another column.")
    guess = _guess(sample, label, kinds)
    if guess and not (guess.classes == 0 and kinds is None and _is_identifier(sample, label)):
        return guess
    if _tells_nothing(sample, label):
        return None
    values = sample.values[label].drop_null()
    shown = names.listing([str(value)[:40] for value in values[:3].to_pylist()])
    other = None if guess else _guess(sample, label, None)
    if other:
        advice = "Leave it out." if node_id else f"Give --task {task_for(other.kind, example_unit(str(choices.task)))}."
        raise InputError(f"{where}, which holds {other.holds}, such as {shown}. That does not suit --task. {advice}")
    raise InputError(
        f"{where}, which holds {shown or 'nothing'}. These are neither classes that several "
        f"{'nodes' if node_id else 'edges'} share nor amounts that vary, so there is nothing to learn. "
        "Name another column."
    )


def _tells_nothing(sample: Sample, name: str) -> bool:
    """The first rows of a table that is sorted by its label have one class, or none."""
    values = sample.values[name]
    return not sample.is_whole and not pa.types.is_nested(values.type) and len(values.drop_null().unique()) <= 2


def _data_columns(sample: Sample, free: list[str]) -> list[str]:
    data = set(sample.free)
    return [name for name in free if name in data and not _is_identifier(sample, name)]


def _find_label(sample: Sample, free: list[str], kinds: tuple[str, ...] | None) -> tuple[str | None, LabelGuess | None]:
    """By its name if the values agree. Otherwise the last column of classes, as most exports put the label last."""
    data = _data_columns(sample, free)
    known = [name for name in free if names.plain(name) in names.LABELS and not _is_identifier(sample, name)]
    known.sort(key=lambda name: (not name[:1].isalpha(), names.LABELS.index(names.plain(name))))
    sure = [name for name in data[::-1] if _SURE_LABEL.fullmatch(names.plain(name))]
    if "x" in map(names.plain, data):  # beside `x`, a `y` of many values is a coordinate
        sure = [name for name in sure if names.plain(name) != "y" or _has_few_values(sample.values[name])]
    rest = [name for name in data if names.plain(name) not in names.TIMES]
    only = rest if len(rest) == 1 and (sample.table.key == TARGET or kinds) else []
    for name in (*known, *sure, *only):
        guess = _guess(sample, name, kinds)
        if guess or (name in known and _tells_nothing(sample, name)):
            return name, guess

    likely = [name for name in data if _LIKELY_LABEL.fullmatch(names.plain(name)) or _FLAG.fullmatch(name)]
    words = [
        name for name in data if names.plain(name) not in names.FEATURES and not looks_numeric(sample.values[name])
    ]
    last = [name for name in sample.table.columns[-1:] if name in data and names.plain(name) not in names.FEATURES]
    for name in (*likely[::-1], *words[::-1], *last):
        guess = _guess(sample, name, kinds)
        most = _FEW_VALUES if name in likely or name in words or not sample.table.named else _FEW_CODES
        is_vector = pa.types.is_nested(sample.values[name].type) and name not in likely and name not in words
        if guess and 0 < guess.classes <= most and not is_vector:
            return name, guess
    return None, None


def propose_features(
    proposal: Proposal,
    sample: Sample,
    node_id: str,
    label: str | None,
    *,
    otherwise: str = "each node's degrees are used",
    degrees: bool = True,
) -> None:
    """`otherwise` says what happens where there are none, and `degrees` whether to add those to any that there are."""
    table = sample.table
    roles = node_columns(table, NodeSettings(path=table.name, id=node_id, label=label))
    taken = (*names.SPLITS, *_MASKS, *names.LABELS)
    free = [name for name in sample.free if names.plain(name) not in taken and name not in (node_id, label)]
    free = [name for name in free if not _is_empty(sample, name)]
    kinds = {name: kind for name in free if not names.is_identifier(name) and (kind := kind_of(sample, name))}
    wanted = set(roles.features)
    if not sample.named(names.FEATURES):
        wanted |= {name for name in free if name not in wanted and _repeats(sample.values[name])}
    columns = [name for name in sample.values if name in wanted and name not in kinds and not _is_empty(sample, name)]
    codes = [name for name in columns if _is_code(sample, name)]
    categories = [name for name in codes if _repeats(sample.values[name])]
    identifiers = [
        name for name in columns if name not in categories and (name in codes or _is_identifier(sample, name))
    ]
    features = [name for name in columns if name not in identifiers]
    categories += [name for name in features if name not in (*roles.features, *codes) and _has_numbers(sample, name)]
    unclear = [name for name, kind in kinds.items() if kind == UNCLEAR_DATES]
    has_inputs = bool(features) or len(kinds) > len(unclear)

    remarks = [] if has_inputs else [f"none were found, so {otherwise}"]
    remarks += [f"left out as identifiers: {names.listing(identifiers)}"] if identifiers else []
    remarks += [f"left out until written like 2024-01-31: {names.listing(unclear)}"] if unclear else []
    proposal.set(f"{NODES}.features", as_ranges(sample, features), "; ".join(remarks))
    if categories:
        proposal.set(f"{NODES}.categories", [sample.reference(name) for name in categories], "codes, not amounts")
    for key, remark in _KIND_REMARKS.items():
        if found := [sample.reference(name) for name, kind in kinds.items() if kind == key]:
            proposal.set(f"{NODES}.{key}", found, remark)
    if has_inputs:
        proposal.set("data.normalize", *SCALING)
        if degrees:
            proposal.set("data.degrees", True, "each node's counts of edges are features too")
        _propose_text_width(proposal, table.rows * list(kinds.values()).count(TEXT))


def plain_columns(sample: Sample) -> tuple[list[str], list[str]]:
    """Those of numbers, lists of numbers or categories, and among them the categories that could pass for numbers."""
    usable, categories = [], []
    for name in sample.free:
        values = sample.values[name]
        if _is_empty(sample, name) or _is_identifier(sample, name) or kind_of(sample, name):
            continue
        if looks_numeric(values) and not _is_code(sample, name):
            usable.append(name)
        elif _repeats(values):
            usable.append(name)
            categories += [name] if looks_numeric(values) or _has_numbers(sample, name) else []
    return usable, categories


def may_have_gaps(sample: Sample) -> bool:
    """For a table too large to ingest on trial."""

    def has_gaps(values: pa.Array) -> bool:
        values = values.flatten() if is_list(values.type) and not values.null_count else values
        are_floats = pa.types.is_floating(values.type)
        return len(_present(values)) < len(values) or (are_floats and not pc.all(pc.is_finite(values)).as_py())

    unlabelled = (name for name in sample.free if names.plain(name) not in (*names.LABELS, *names.SPLITS))
    return not sample.is_whole or any(has_gaps(sample.values[name]) for name in unlabelled)


def _propose_text_width(proposal: Proposal, texts: int) -> None:
    width = TEXT_WIDTH
    while width > _LEAST_TEXT_WIDTH and width * texts > _TEXT_VALUES:
        width //= 2
    if width < TEXT_WIDTH:
        proposal.set("data.text_width", width, f"terms a column; {TEXT_WIDTH:,} tell more, if the workers have room")


def _present(values: pa.Array) -> pa.Array:
    return (without_gaps(values) if is_text(values.type) else values).drop_null()


def _is_empty(sample: Sample, name: str) -> bool:
    return sample.is_whole and not len(_present(sample.values[name]))


def _has_numbers(sample: Sample, name: str) -> bool:
    """Whether some of a column's words may look like numbers, which ingestion refuses unless they are categories."""
    values = sample.values[name]
    return is_text(values.type) and bool(not sample.is_whole or pc.any(fits(values, NUMBER)).as_py())


def _has_few_values(values: pa.Array) -> bool:
    return _repeats(values) and len(_present(values).unique()) <= _FEW_VALUES


def _repeats(values: pa.Array) -> bool:
    """Whether the values could be categories."""
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type) or pa.types.is_temporal(values.type):
        return False
    present = _present(values)
    distinct = len(present.unique())
    return distinct >= 2 and not are_too_many(distinct, len(present))


def _is_code(sample: Sample, name: str) -> bool:
    """Numbers that name something, such as postcodes. A leading zero gives them away."""
    values = sample.values[name]
    by_name = _CODE.fullmatch(names.plain(name)) and not pa.types.is_nested(values.type)
    if by_name and len(values.drop_null().unique()) > 2:  # `has_phone` is a flag
        return True
    return is_text(values.type) and len(values) > 0 and share(fits(values.fill_null(""), r"0\d{3,}")) > 0.01


def _is_identifier(sample: Sample, name: str) -> bool:
    """By its name, or as whole numbers that never repeat and either count the rows or are too long to be amounts."""
    values = sample.values[name]
    if pa.types.is_nested(values.type) or pa.types.is_boolean(values.type):
        return False
    if names.is_identifier(name):
        return pc.count_distinct(values).as_py() > 2 if not pa.types.is_null(values.type) else False
    if len(values) < _ENOUGH_ROWS or not is_unique(values.slice(0, 200)):
        return False
    ids = sample.ids(name)
    if ids is None or ids.type != pa.int64() or not is_unique(ids):
        return False
    numbers = ids.to_numpy().astype(np.float64)
    return bool(np.ptp(numbers) < max(len(numbers), sample.table.rows) or np.abs(numbers).min() >= 1e9)


def as_ranges(sample: Sample, features: list[str]) -> list[str | int]:
    """Four or more neighbouring columns become `first..last`."""
    position = {name: at for at, name in enumerate(sample.table.columns)}
    runs: list[list[str]] = []
    for name in features:
        if runs and position[name] == position[runs[-1][-1]] + 1 and ".." not in name + runs[-1][0]:
            runs[-1].append(name)
        else:
            runs.append([name])
    entries: list[str | int] = []
    for run in runs:
        references = [sample.reference(name) for name in run]
        entries += references if len(run) < 4 else [f"{references[0]}..{references[-1]}"]
    return entries
