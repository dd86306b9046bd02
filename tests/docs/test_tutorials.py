"""Every tutorial runs, and prints what its page shows."""

from pathlib import Path

import pytest
from docs.pages import agree, run_page, with_real_output

TUTORIALS = sorted((Path(__file__).parents[2] / "docs/tutorials").glob("*.md"))
SLOW = ("language-model", "research")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "path",
    [pytest.param(each, marks=[pytest.mark.slow] * (each.stem in SLOW)) for each in TUTORIALS],
    ids=lambda path: path.stem,
)
def test_a_tutorial_shows_its_real_output(path):
    outputs = run_page(path.read_text(encoding="utf-8"))
    assert any(output.shown for output in outputs)
    for output in outputs:
        assert agree(output.shown, output.printed, output.is_sampled), (
            f"{output.code}\nThe page shows:\n{output.shown}\nThe code prints:\n{output.printed}\n"
            f"If that is right, update the page with: python tests/docs/pages.py {path}"
        )


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("accuracy 91.1%", "accuracy   90.3%\n"),
        ("drift 0.013", "drift 0.016"),
        ("at −0.1 points", "at +0.1 points"),
        ("s = 1,004", "s = 998"),
        ("12 samples in 14 s.", "12 samples in 120 s."),
    ],
)
def test_rounding_spacing_and_timings_may_differ(shown, printed):
    assert agree(shown, printed)


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("accuracy 91.1%", "accuracy 81.1%"),
        ("drift 0.013", "drift 0.130"),
        ("drift 1.3e-05", "drift 1.3e-04"),
        ("drift 0.013", "drift nan"),
        ("version 1", "version 2"),
        ("encoder.layer.40", "encoder.layer.41"),
        ("is better", "is worse"),
        ("1 2", "1 2 3"),
        ("", "anything"),
    ],
)
def test_other_words_and_other_numbers_are_noticed(shown, printed):
    assert not agree(shown, printed)


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("drift 1.77", "drift 2.02"),
        ("in place of 3", "in place of 3.37"),
        ("a share of 41%.", "a share of 37%."),
        ("RUN  3.48  '(' (6%)  ' me' (76%)", " believers.  3.47  '\\n' (29%)  ' item' (80%)"),
    ],
)
def test_sampled_output_alone_may_differ_as_another_draw_does(shown, printed):
    assert agree(shown, printed, is_sampled=True)
    assert not agree(shown, printed)


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("drift 0.170", "drift 0.377"),
        ("drift 0.377", "drift 0.170"),
        ("drift 0.170", "drift -0.170"),
        ("drift 0.170", "drift nan"),
        ("keeps 98.4%", "keeps 90.0%"),
        ("on 4 passages", "on 3 passages"),
        ("0.377\n0.170 chosen", "0.377 chosen\n0.170"),
        ("RUN  3.48  '(' (6%)  ' me' (76%)", ""),
    ],
)
def test_sampled_output_must_still_tell_the_same_story(shown, printed):
    assert not agree(shown, printed, is_sampled=True)


def test_only_the_block_below_the_mark_counts_as_sampled():
    plain = "```python\nprint(1)\n```\n```text\n1\n```\n"
    marked = plain.replace("```text", "<!-- sampled -->\n```text")
    assert [output.is_sampled for output in run_page(plain + marked + plain)] == [False, True, False]


def test_blocks_share_files_and_names_and_their_output_is_written_into_the_page():
    page = (
        '```csv title="data/a.csv"\n3\n```\n'
        "```python\ncount = int(open('data/a.csv').read())\n```\n"
        "```sh\nnot run\n```\n"
        "```python\nprint(count + 1)\n```\n"
        "```text\n{}\n```\n"
    )
    assert with_real_output(page.format("stale")) == page.format(4)


def test_a_command_that_fails_fails_the_page():
    with pytest.raises(AssertionError, match="nowhere"):
        run_page("```console\n$ layerkeep history nowhere\n```\n")
