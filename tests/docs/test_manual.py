"""What `mkdocs build --strict` cannot check."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ["*.md", "src/**/*.py", "tests/**/*.py", "benchmarks/**/*.py", "examples/*.py", "recipes/**/*.toml"]


@pytest.mark.parametrize("module", ["layerkeep", "layerkeep.reports", "layerkeep.theory"])
def test_the_api_reference_lists_exactly_the_exported_names(module):
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    listed = re.findall(rf"^::: {re.escape(module)}\.(\w+)$", page, re.MULTILINE)
    assert sorted(listed) == sorted(importlib.import_module(module).__all__)


def test_pages_that_are_named_outside_the_manual_exist():
    missing = [
        (path.name, page)
        for pattern in SOURCES
        for path in ROOT.glob(pattern)
        for page in re.findall(r"\bdocs/[\w/-]+\.(?:md|png)", path.read_text(encoding="utf-8"))
        if not (ROOT / page).exists()
    ]
    assert missing == []


@pytest.mark.slow
def test_the_tables_on_the_paper_are_those_that_its_records_give():
    page = (ROOT / "docs/results/paper.md").read_text(encoding="utf-8")
    script = "import sys, report; sys.stdout.write(report.filled(sys.stdin.read()))"
    command = [sys.executable, "-X", "utf8", "-c", script]
    without_tables = re.sub(r"(<!-- table: .+ -->\n)\n(?:\|.*\n)+", r"\1", page)
    folder = ROOT / "benchmarks/paper"
    remade = subprocess.check_output(command, input=without_tables, cwd=folder, encoding="utf-8")
    assert without_tables != page == remade
