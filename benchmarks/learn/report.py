"""The tables of docs/results/learn.md, from the records."""

from collections.abc import Callable, Iterable

import data_sets
from records import select


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def table(names: Iterable[str], rows: dict[str, tuple[dict, Callable[[dict], str]]]) -> None:
    """A row is the fields that select its records, and how one is shown."""
    print("\n| | " + " | ".join(names) + " |\n| --- |" + " --- |" * len(list(names)))
    for label, (fields, shown) in rows.items():
        cells = [shown(found[-1]) if (found := select(data=name, **fields)) else "not run" for name in names]
        print(f"| {label} | " + " | ".join(cells) + " |")


def accuracy(record: dict) -> str:
    return percent(record["accuracy"])


def errors(record: dict) -> list[float]:
    return [each["forecast"] - each["measured"] for each in record["each"] if "forecast" in each]


def within_3_points(record: dict) -> str:
    return f"{sum(abs(error) <= 0.03 for error in errors(record))} of {len(errors(record))}"


def cost(part: str) -> Callable[[dict], str]:
    units = {"seconds": "s", "megabytes": "MB"}
    return lambda record: ", ".join(f"{value:g} {units[key]}" for key, value in record[part].items())


def report() -> None:
    learn = {count: {"arm": "learn", "updates": count} for count in (1, 5, 20)}
    table(
        data_sets.MODELS,
        {
            "frozen backbone, nearest means": ({"arm": "nearest means"}, accuracy),
            "**`learn`, 5 updates**": (learn[5], accuracy),
            "**`learn`, 20 updates**": (learn[20], accuracy),
            "`learn`, all at once": (learn[1], accuracy),
            "full fine-tuning on all the data": (
                {"arm": "fine-tuning"},
                lambda each: f"{accuracy(each)} (epochs: {each['epochs']}, {each['seconds']} s)",
            ),
        },
    )
    forecasts = {f"within 3 points, {count} updates": (learn[count], within_3_points) for count in (5, 20)}
    forecasts["mean of forecast − measured, 20 updates"] = (
        learn[20],
        lambda each: f"{100 * sum(errors(each)) / len(errors(each)):+.1f}",
    )
    table(data_sets.MODELS, forecasts)
    open_set = {"arm": "open set"}
    table(
        data_sets.MODELS,
        {
            "known inputs turned away": (open_set, lambda each: percent(each["known"])),
            "unknown inputs turned away": (open_set, lambda each: percent(each["unknown"])),
            "largest difference after removing": (open_set, lambda each: f"{each['removal_gap']:.0e}"),
            "largest difference after merging": (open_set, lambda each: f"{each['merge_gap']:.0e}"),
        },
    )
    costs = {"arm": "costs"}
    table(
        ["pacs", "banking77"],
        {
            "a script that only embeds the files": (costs, cost("embedding")),
            "a later update": (costs, cost("second")),
            "the first update": (costs, cost("first")),
            "times that an image is opened": (
                costs,
                lambda each: f"{each['opened']:g}" if "opened" in each else "",
            ),
            "speed of one call for 64 inputs, against 64 calls": (
                costs,
                lambda each: f"{each['batch_speed_up']} ×",
            ),
            "largest difference of ONNX's probabilities": (costs, lambda each: f"{each['onnx_gap']:.0e}"),
        },
    )


if __name__ == "__main__":
    report()
