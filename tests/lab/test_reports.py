import re
from xml.etree import ElementTree

import pytest

from spillgate.lab.load.findings import Findings
from spillgate.lab.load.report import load_report
from spillgate.lab.plan import Step, Stream
from spillgate.lab.records import Run
from spillgate.lab.report.charts import Series, line_chart
from spillgate.lab.report.page import Table, render_page
from spillgate.lab.report.tables import percent

MARKUP = "_<script>$x^$ & y</script>"


def test_a_series_name_stays_text_in_a_chart():
    svg = line_chart([Series(MARKUP, [(1, 2), (2, None)])], x_label="x", y_label="y")

    assert MARKUP in ElementTree.fromstring(svg).itertext()


def test_text_stays_text_in_a_page():
    pairs, table = [(MARKUP, MARKUP)], Table(MARKUP, [MARKUP], [[MARKUP]], MARKUP)

    page = render_page(MARKUP, [table], lead=MARKUP, figures=pairs, warnings=[MARKUP], settings=pairs)

    assert "<script" not in page


def test_a_run_with_no_requests_still_has_a_report_that_needs_no_other_file():
    findings = Findings.of(Run([], 0.0), "localhost", Stream(steps=[Step(1, 1)]), timeout=1, seed=0)

    page = load_report(findings)

    assert page.count("<svg") == 4
    assert not re.search(r'(src|href)="[^#]|url\([^#]|@import', page)


@pytest.mark.parametrize(("share", "text"), [(0, "0%"), (1e-5, "<0.1%"), (0.99999, ">99.9%"), (1, "100%")])
def test_rounding_never_hides_a_few(share, text):
    assert percent(share) == text
