"""The manual's examples run, its tutorial can be followed, and its links lead somewhere."""

import importlib.util
import re
import shlex

import pytest
from PIL import Image
from typer.testing import CliRunner

from simulacrum.cli import app

from .helpers import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "spec.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

# Added to the tutorial's commands, to keep the test short. Where an option repeats, the last one counts.
SHORTER = {
    "bench": ["--num-envs", "256"],
    "train": ["--steps", "32768", "--episodes", "256"],
    "watch": ["--steps", "20"],
}


def code_blocks(page):
    """Each fenced block's language and text, in order."""
    return CODE_BLOCK.findall(page.read_text("utf-8"))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def examples(page):
    """Those that need an extra say so in their first line, and are left out without it."""
    blocks = [text for language, text in code_blocks(page) if language == "python"]
    return [x for x in blocks if all(map(importlib.util.find_spec, re.findall(r"^# needs: (\w+)", x)))]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n\n".join(examples(page)), "utf-8")
    assert run_python("-W", "error::UserWarning", "example.py", cwd=tmp_path).returncode == 0


def apply_diff(diff, folder):
    """Edit a file as a reader would: the old lines of each hunk must be found in exactly one place."""
    header, *hunks = diff.split("@@\n")
    path = folder / header.removeprefix("--- ").strip()
    text = path.read_text("utf-8")
    for hunk in hunks:
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert text.count(old) == 1, f"{path.name} should have these lines once:\n{old}"
        text = text.replace(old, new)
    path.write_text(text, "utf-8")


def run_command(line):
    """Returns what it printed. A command that is meant to fail ends with the comment `# fails`."""
    program, command, *arguments = shlex.split(line, comments=True)
    assert program == "simulacrum"
    result = CliRunner().invoke(app, [command, *arguments, *SHORTER.get(command, [])], catch_exceptions=False)
    expected_status = 1 if line.endswith("# fails") else 0
    assert result.exit_code == expected_status, f"{line}\n{result.output}"
    return result.output


@pytest.mark.filterwarnings("error::UserWarning")  # Rules that do not fuse only warn.
def test_the_tutorial_can_be_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = []
    for language, text in code_blocks(ROOT / "docs/tutorial.md"):
        if language == "diff":
            apply_diff(text, tmp_path)
        elif language == "bash":
            printed.append(run_command(text.strip()))
        else:  # The last command's output, in which "..." stands for anything.
            assert language == "text"
            pattern = ".*".join(re.escape(part.strip()) for part in text.split("..."))
            assert re.search(pattern, printed[-1], re.DOTALL), printed[-1]

    assert any(re.search(r"^ *(simd|triton) +256 ", output, re.MULTILINE) for output in printed), "no fused bench"
    with Image.open(tmp_path / "ice.gif") as gif:
        assert gif.n_frames > 1


def anchors(page):
    """The anchor of each heading, as GitHub spells it."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []
