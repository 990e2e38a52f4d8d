"""Words, emoticons and slang, each rated as positive or negative by ten people.

Data: Hutto and Gilbert, "VADER: A Parsimonious Rule-based Model for Sentiment Analysis of Social Media
Text" (ICWSM 2014), as the vaderSentiment package ships it under the MIT licence.
"""

import zlib
from importlib import resources

import numpy as np

_STEM = 4


def sentiment_words(held_out: bool = False) -> tuple[list[str], list[str]]:
    """Texts and their labels, in a fixed random order. A fifth is held out, and no word stem is on both sides."""
    lines = (resources.files("vaderSentiment") / "vader_lexicon.txt").read_text("utf-8").splitlines()
    ratings = {cells[0]: float(cells[1]) for cells in (line.split("\t") for line in lines)}
    texts = [text for text in ratings if (zlib.crc32(text[:_STEM].lower().encode()) % 5 == 0) == held_out]
    texts = [texts[index] for index in np.random.RandomState(0).permutation(len(texts))]
    return texts, ["positive" if ratings[text] > 0 else "negative" for text in texts]
