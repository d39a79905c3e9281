"""Free text as terms. Stored graphs and models hold the terms' hashes, so the rules here never change."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.tasks.ingest.values import Origin, is_list, is_text, to_text

MOST_CHARACTERS = 8192  # more than enough for the most terms that a node keeps
_STEM, _ENDING = 5, 2  # in characters
# Scripts that put no spaces between words, or as in Korean none between a word and its particles.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\x{30fc}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"


def as_text(values: pa.Array, origin: Origin) -> pa.Array:
    """The start of each text, with an empty one for a null. A list of texts counts as one."""
    if is_list(values.type) and is_text(values.type.value_type):
        values = pa.array([" ".join(filter(None, texts or ())) for texts in values.to_pylist()], pa.large_string())
    if pa.types.is_floating(values.type):  # as pandas makes of a column with nothing in it
        values = pc.if_else(pc.is_nan(values), None, values)
    text = to_text(values, origin).cast(pa.large_string()).fill_null("")
    return pc.utf8_slice_codeunits(text, 0, MOST_CHARACTERS)


def terms_of(text: pa.Array) -> pa.LargeListArray:
    """Each text's terms, in order and with repeats."""
    folded = [unicodedata.normalize("NFKC", value).casefold() for value in text.to_pylist()]
    spaced = pc.replace_substring_regex(pa.array(folded, pa.large_string()), rf"{_UNSPACED}+|\p{{So}}", r" \0 ")
    words = pc.split_pattern_regex(spaced, r"[^\pL\pN\pM\p{So}]+")
    encoded = words.flatten().dictionary_encode()  # so that Python sees each word once
    unspaced = pc.match_substring_regex(encoded.dictionary, f"^{_UNSPACED}").to_pylist()
    distinct = zip(encoded.dictionary.to_pylist(), unspaced, strict=True)
    by_word = [_character_grams(word) if is_run else _word_terms(word) for word, is_run in distinct]
    terms = pa.array(by_word, pa.large_list(pa.large_string())).take(encoded.indices)
    return pa.LargeListArray.from_arrays(np.asarray(terms.offsets)[np.asarray(words.offsets)], terms.values)


def _word_terms(word: str) -> list[str]:
    """A long word's start stands for its other forms too, and its ending tells its language and its kind.

    In 2,048 places, whole words and character 3- to 5-grams did worse on short names, and no better on abstracts.
    """
    if len(word) > _STEM and not any(map(str.isdigit, word)):
        return [word[:_STEM], f"-{word[-_ENDING:]}"]
    return [word] if word else []


def _character_grams(run: str) -> list[str]:
    """Each character, and each two in a row."""
    return [run[at : at + size] for at in range(len(run)) for size in (1, 2) if at + size <= len(run)]
