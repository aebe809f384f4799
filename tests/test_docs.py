import re
from pathlib import Path

import pytest

from spillgate import Shedder, ShedMiddleware

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_its_app_can_be_built(code):
    names = {"__name__": __name__}

    exec(code, names)

    if "app" in names:
        app = names["app"]
        layer = getattr(app, "wsgi_app", None) or getattr(app, "build_middleware_stack", lambda: app)()
        while not hasattr(layer, "shedder"):
            layer = layer.app
        assert layer.shedder.mode == "enforce"


def test_the_settings_example_is_valid(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.DOTALL)
    (tmp_path / "spillgate.toml").write_text(text)

    assert (
        ShedMiddleware(None, shedder=Shedder(settings=tmp_path / "spillgate.toml")).shedder.policy.max_wait
        == 2
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []
