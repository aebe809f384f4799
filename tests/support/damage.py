"""Inputs that are nearly right, for fuzzing."""

import re

from hypothesis import strategies as st

ODD_VALUES = [
    b"0",
    b"-1",
    b"1e999",
    b"nan",
    b"inf",
    b"true",
    b"null",
    b'""',
    b"[]",
    b"{}",
    b"[[1]]",
    b"9" * 400,
]
ODD_VALUES += [
    b"1979-05-27",
    b"07:32:00",
    b'"\\u0000"',
    b'"\\ud800"',
    b'"redis://["',
    b"1e-320",
    b"\n",
    b'"',
    b"\xff",
]


@st.composite
def damaged(draw, samples):
    """A good input with a few words replaced by other words of it, odd values or any bytes."""
    words = re.findall(rb'"[^"\n]*"|[\w.]+|.', draw(st.sampled_from(samples)), re.DOTALL)
    places = [place for place, word in enumerate(words) if word.strip()]
    others = st.sampled_from(ODD_VALUES) | st.sampled_from(words) | st.binary(max_size=6)
    for place, word in draw(st.lists(st.tuples(st.sampled_from(places), others), min_size=1, max_size=3)):
        words[place] = word
    return b"".join(words)
