import importlib.util
import re

import pytest

from .helpers import ROOT, run_python

PAGES = [path for path in (ROOT / "README.md", ROOT / "spec.md", *sorted(ROOT.glob("docs/**/*.md")))]


def examples(page):
    """Those that need an extra say so in their first line, and are left out without it."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [x for x in blocks if all(map(importlib.util.find_spec, re.findall(r"^# needs: (\w+)", x)))]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n\n".join(examples(page)), "utf-8")
    assert run_python("-W", "error::UserWarning", "example.py", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
