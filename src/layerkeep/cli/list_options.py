"""Options that take several values."""

from typing import Any

from typer.core import TyperCommand

_LISTS = ("--data", "--tasks")


class ListAfterOption(TyperCommand):
    """Reads `--data A B` as `--data A --data B`, since an option otherwise takes one value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            if word.partition("=")[0] in _LISTS:
                spread += word.split("=", 1)
            elif len(spread) > 1 and spread[-2] in _LISTS and not word.startswith("-"):
                spread += [spread[-2], word]
            else:
                spread.append(word)
        return super().parse_args(ctx, spread)
