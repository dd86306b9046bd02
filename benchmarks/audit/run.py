"""Audit the runs of benchmarks/answers with no data, and record both models' marks on the checks.

    python benchmarks/audit/run.py "facts plain 0" "style plain 0"

Run it in the folder where benchmarks/answers/run.py left its adapters. A run that is in the records is
skipped. The answers are kept under runs/benchmarks/audit, so the base answers only once.
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layerkeep.assessing.abilities.answering import Begun, Respondent
from layerkeep.assessing.abilities.checks import checks_for
from layerkeep.assessing.abilities.examination import examined
from layerkeep.assessing.abilities.questions import Answer
from layerkeep.writing.vocabulary import Vocabulary

ANSWERS = Path(__file__).parents[1] / "answers"
RECORDS = Path(__file__).with_name("records.jsonl")
KEPT = Path("runs/benchmarks/audit")


@dataclass(frozen=True)
class Remembering(Respondent):
    file: Path

    def answers(self, begun: Sequence[Begun], rooms: int = 1, is_whole: bool = False) -> list[Answer]:
        known = json.loads(self.file.read_text()) if self.file.exists() else {}
        keys = [f"{question.prompt} {question.expected} {len(answer.tokens)}" for question, answer in begun]
        missing = {key: each for key, each in zip(keys, begun, strict=True) if key not in known}
        known |= zip(missing, super().answers(list(missing.values()), rooms, is_whole), strict=True)
        self.file.write_text(json.dumps(known))
        return [Answer(text, has_ended, tuple(tokens)) for text, has_ended, tokens in map(known.get, keys)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar='"JOB METHOD SEED"')
    parser.add_argument("--model", default="135M")
    options = parser.parse_args()
    sys.path.insert(0, str(ANSWERS))
    from methods import Run

    KEPT.mkdir(parents=True, exist_ok=True)
    RECORDS.touch()
    start = Run(options.model, ("facts",), "base", 0)
    base = start.start().unload()
    words = Vocabulary(start.tokenizer(), base, None)
    of_base, questions = Remembering(base, words, KEPT / f"{options.model} base.json"), checks_for(words)
    for name in options.runs:
        identity = {"model": options.model, "run": name}
        if any(identity.items() <= json.loads(line).items() for line in RECORDS.read_text().splitlines()):
            continue
        job, method, seed = name.split()
        run, started = Run(options.model, tuple(job.split("+")), method, int(seed)), time.process_time()
        tuned = Remembering(run.end().merge_and_unload(), words, KEPT / f"{options.model} {name}.json")
        marks: dict[str, list[str]] = {}
        for mark in (pair.mark for pair in examined(of_base, tuned, questions)):
            before, after = marks.get(mark.ability, ["", ""])
            marks[mark.ability] = [f"{before}{mark.was_right:d}", f"{after}{mark.is_right:d}"]
        with RECORDS.open("a") as file:
            print(json.dumps(identity | {"checks": marks}), file=file)
        print(f"{name}: {time.process_time() - started:.0f} s")


if __name__ == "__main__":
    main()
