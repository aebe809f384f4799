from hypothesis import given
from hypothesis import strategies as st

from spillgate.wire.replies import LONGEST_HINT, retry_after

DATES = st.from_regex(
    r"(Sun,? )?\d{1,3}[ -]Nov[ -]\d{1,6} \d\d:\d\d:\d\d( GMT| [+-]\d{4,9})?", fullmatch=True
)
VALUES = st.none() | st.text() | DATES | st.from_regex(r"[0-9.,e -]{0,200}", fullmatch=True)


@given(st.fixed_dictionaries({"retry-after": VALUES, "retry-after-ms": VALUES, "date": VALUES}))
def test_any_hint_is_a_bounded_wait_or_none(headers):
    seconds = retry_after(headers.get, 1e9)

    assert seconds is None or 0 <= seconds <= LONGEST_HINT


def test_a_date_is_read_against_our_clock_when_the_response_has_none():
    assert retry_after({"retry-after": "Sun, 09 Sep 2001 01:46:45 GMT"}.get, 1e9) == 5
