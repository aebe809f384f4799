from math import nan

import numpy as np
import pytest

from spillgate.lab.load.target import Target
from spillgate.lab.plan import LoadError, Step, Stream, check_run
from spillgate.terms import Criticality

STEPS = [Step(10, 1)]


def test_arrivals_are_fixed_by_the_seed():
    stream = Stream(steps=STEPS)

    assert list(stream.arrivals(1)) == list(stream.arrivals(1)) != list(stream.arrivals(2))


def test_arrivals_are_poisson_and_follow_the_steps():
    times = [at for at, _ in Stream(steps=[Step(5000, 1), Step(0, 1), Step(2000, 1)]).arrivals(0)]
    gaps = np.diff(times[:4000])

    assert np.histogram(times, [0, 1, 2, 3])[0] == pytest.approx([5000, 0, 2000], rel=0.06)
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.06)


def test_tiers_follow_their_weights():
    stream = Stream(steps=[Step(5000, 1)], tier={Criticality.CRITICAL: 1, Criticality.SHEDDABLE: 4})
    tiers = [tier for _, tier in stream.arrivals(0)]

    assert tiers.count(Criticality.SHEDDABLE) / len(tiers) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": []}, "number of steps"),
        ({"steps": [Step(nan, 1)]}, "a rate"),
        ({"steps": [Step(0, 1)]}, "above 0"),
        ({"steps": [Step(100_000, 100)]}, "2,000,000"),
        ({"steps": [Step(1, 3000)] * 2}, "3,600"),
        ({"headers": [("A", "b\r\nC: d")]}, "line break"),
        ({"method": "GET /"}, "one word"),
        ({"connections": 5, "keep_alive": False}, "kept open"),
    ],
)
def test_a_plan_out_of_bounds_says_why(options, message):
    with pytest.raises(LoadError, match=message):
        check_run([Stream(**{"steps": STEPS, **options})], timeout=1)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("localhost:8000", "http://localhost:8000/"),
        ("localhost/a?next=http://b", "http://localhost/a?..."),
        ("HTTPS://ann:secret@[::1]:443/a b#c", "https://[::1]/a%20b"),
    ],
)
def test_a_url_is_read_as_curl_reads_it_and_shown_without_secrets(url, shown):
    assert str(Target.parse(url)) == shown


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "localhost:port", "localhost:0", "http://[::1", "a b"]
)
def test_a_malformed_url_is_an_error(url):
    with pytest.raises(LoadError, match="URL"):
        Target.parse(url)


def test_a_given_header_replaces_ours_and_an_empty_one_removes_it():
    stream = Stream(steps=STEPS, headers=[("host", "shop"), ("User-Agent", ""), ("Accept", "")])

    request = Target.parse("a:b@localhost/é?q=%20").request(stream, None)

    assert request == b"GET /%C3%A9?q=%20 HTTP/1.1\r\nAuthorization: Basic YTpi\r\nhost: shop\r\n\r\n"
