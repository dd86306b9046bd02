"""Runs the code blocks of a Markdown page, in order, in the working directory.

| block | what happens |
| --- | --- |
| `python` | It runs, in one namespace for the whole page. The next `text` block is what it prints. |
| `console` | Each `$ layerkeep ...` line runs. The lines below it are its results and its warnings. |
| any with `title="NAME"` | It is saved as the file NAME. |
| any other, such as `sh` | Nothing. |

Output that rests on text which a model samples has the line `<!-- sampled -->` above its block. Another CPU
draws partly other text, so that output is compared more loosely.

`python tests/docs/pages.py PAGE` writes the real output into the page. Give it an empty `text` block to fill.
"""

import contextlib
import io
import math
import re
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from layerkeep.cli import main

BLOCK = re.compile(
    r'^```(?P<language>\w*)(?: title="(?P<title>[^"]+)")?[^\n]*\n(?P<body>.*?)^```$', re.MULTILINE | re.DOTALL
)
COMMAND = re.compile(r"^\$ (?P<command>.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.MULTILINE)
NUMBER = re.compile(r"((?<![\w.])[-+−]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)")
TIMING = re.compile(r"\d[\d.,]* (?:s|seconds?|min|minutes?)\b")
RULE = re.compile(r"─+|^[- ]+$", re.MULTILINE)
SAMPLED = "<!-- sampled -->"
WORDING_OF_AN_ANSWER = re.compile(r" -> .* ")  # its last word must agree
ROW_OF_TOKENS = re.compile(r"^.*\(\d+%\) .*\(\d+%\)$", re.MULTILINE)

# Another CPU rounds differently, and training magnifies that.
RELATIVE_TOLERANCE = 0.05
LAST_DIGIT_TOLERANCE = 5
# Between instruction sets, the tutorials' sampled figures differ by up to 1.4 times and 2 points.
SAMPLED_FACTOR = 2
SAMPLED_POINTS = 5


@dataclass
class Output:
    code: str
    printed: str
    shown: str = ""
    span: tuple[int, int] | None = None  # of `shown` in the page
    is_sampled: bool = False


def run_page(page):
    """The output of each piece of code, beside what the page shows for it."""
    outputs, namespace = [], {"__name__": "__main__"}
    for block in BLOCK.finditer(page):
        language, title, body = block.group("language", "title", "body")
        is_sampled = page[: block.start()].rstrip().endswith(SAMPLED)
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(body, encoding="utf-8")
        elif language == "python":
            outputs.append(Output(body, run_python(body, namespace)))
        elif language == "text":
            assert outputs and not outputs[-1].span, f"No Python block prints this:\n{body}"
            outputs[-1].shown, outputs[-1].span = body, block.span("body")
            outputs[-1].is_sampled = is_sampled
        elif language == "console":
            assert body.startswith("$ "), f"A console block begins with '$ ':\n{body}"
            for call in COMMAND.finditer(page, *block.span("body")):
                printed = run_command(call["command"])
                outputs.append(
                    Output(call["command"], printed, call["output"], call.span("output"), is_sampled)
                )
    return outputs


def run_python(code, namespace):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        exec(code, namespace)
    return stdout.getvalue()


def run_command(command):
    """In this process, which saves importing torch for every command."""
    program, *arguments = shlex.split(command, comments=True)
    assert program == "layerkeep", f"Only layerkeep can run in a console block. Use `sh` for: {command}"
    with (
        mock.patch("layerkeep.cli.output.stdout._width", 100),  # COLUMNS counts only at the first import
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            main(arguments)
        except SystemExit as stop:
            assert not stop.code, f"{command}\n{stderr.getvalue()}"
    warnings = [line for line in stderr.getvalue().splitlines(keepends=True) if line.startswith("Warning:")]
    return stdout.getvalue() + "".join(warnings)


def agree(shown, printed, is_sampled=False):
    """The words are the same and the numbers are close. Spacing, timings and sampled tokens do not count."""
    if is_sampled:
        shown, printed = (ROW_OF_TOKENS.sub("TOKENS", text) for text in (shown, printed))
        shown, printed = (WORDING_OF_AN_ANSWER.sub(" -> ", text) for text in (shown, printed))
    expected, actual = _words_and_numbers(shown), _words_and_numbers(printed)
    return expected[::2] == actual[::2] and all(
        _are_close(first, second) or (is_sampled and _are_alike(first, second, words_after))
        for first, second, words_after in zip(expected[1::2], actual[1::2], expected[2::2], strict=True)
    )


def _words_and_numbers(text):
    """Words at the even places, and numbers at the odd ones."""
    text = RULE.sub("", TIMING.sub("TIME", text))
    return [part.split() if place % 2 == 0 else part for place, part in enumerate(NUMBER.split(text))]


def _are_close(shown, printed):
    mantissa, _, exponent = shown.partition("e")
    decimals = len(mantissa.partition(".")[2])
    last_digit = 10.0 ** (int(exponent or 0) - decimals) if decimals else 0
    first, second = _value(shown), _value(printed)
    return math.isclose(first, second, rel_tol=RELATIVE_TOLERANCE, abs_tol=LAST_DIGIT_TOLERANCE * last_digit)


def _are_alike(shown, printed, words_after):
    first, second = _value(shown), _value(printed)
    if words_after and words_after[0].startswith("%"):
        return abs(first - second) <= SAMPLED_POINTS
    is_count = shown.isdigit() and printed.isdigit()
    return not is_count and math.isclose(first, second, rel_tol=1 - 1 / SAMPLED_FACTOR)


def _value(number):
    return float(number.replace(",", "").replace("−", "-"))


def with_real_output(page):
    for output in reversed(run_page(page)):
        if output.span:
            start, end = output.span
            lines = output.printed.rstrip().splitlines()
            page = page[:start] + "".join(f"{line.rstrip()}\n" for line in lines) + page[end:]
    return page


if __name__ == "__main__":
    torch.set_num_threads(1)
    for path in [Path(argument).resolve() for argument in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            path.write_text(with_real_output(path.read_text(encoding="utf-8")), encoding="utf-8")
