"""Which inputs `model.input_dropout` spares.

One term of a text can stand in for another, so dropping some teaches the model not to lean on any. Nothing stands in
for a node's age or income, and dropping those only adds noise.
"""

from halograph.storage.inputs.dates import DateCode
from halograph.storage.inputs.numbers import NumberCodes
from halograph.storage.transform import FeatureTransform

WIDEST_NARROW = 32  # inputs of one column
MOST_NARROW = 100  # more columns than this are one wide feature that was written out, as in `word_1` to `word_500`


def narrow_inputs(transform: FeatureTransform) -> list[int]:
    """Their places in the model's input."""
    spans, start = [], 0
    for column in transform.columns:
        if column.width <= WIDEST_NARROW or isinstance(column.code, NumberCodes | DateCode):
            spans.append(range(start, start + column.width))
        start += column.width
    return [place for span in spans for place in span] if len(spans) <= MOST_NARROW else []
