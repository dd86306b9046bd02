"""Weigh the layers in several ways, and record what each way learns and forgets. Recorded runs are skipped.

    LAYERKEEP_DATA=DIR python benchmarks/paper/run.py [--regimes NAME...]

DIR holds cifar100 and mnist as recipes take them, language/ as benchmarks/language/texts.py describes it, and
{train,test}.csv.gz with the columns text and label in banking77 and text5/dbpedia. Several processes may run
at once, each on other regimes.
"""

import argparse

import ledger
import torch
import transformers
from regimes import MANY_SEEDS, PILOT_SEED, REGIMES, SCHEDULES, SEEDS, Regime
from trials import Trials

MOST_RUNGS = 8
FIRST_STRENGTHS = {"fisher": 100.0, "l2": 1.0, "kronecker": 3.0, "replay": 1.0}


class Study:
    def __init__(self, regime: Regime) -> None:
        self.regime, self.seed, self.trials = regime, None, None

    def run(self, seed: int, method: str, schedule: str = "uniform", strength: float | None = None) -> dict:
        key = {"regime": self.regime.name, "seed": seed, "method": method, "schedule": schedule}
        key["strength"] = strength and ledger.rounded(strength)
        return ledger.recorded(key, lambda: self._trials_of(seed).run(method, schedule, key["strength"]))

    def _trials_of(self, seed: int) -> Trials:
        if seed != self.seed:
            self.seed, self.trials = seed, Trials(self.regime, seed)
            self.trials.run("start", "uniform", None)
        return self.trials

    def search(self, method: str, schedule: str, first: float) -> float:
        """Widen the pilot's grid towards its best strength until that lies inside, and return it."""
        scores = {0: self.run(PILOT_SEED, method, schedule, first)["score"]}
        while len(scores) < MOST_RUNGS:
            best = max(sorted(scores), key=scores.get)
            if not (open_rungs := [rung for rung in (best + 1, best - 1) if rung not in scores]):
                break
            strength = first * ledger.RUNG ** open_rungs[0]
            scores[open_rungs[0]] = self.run(PILOT_SEED, method, schedule, strength)["score"]
        return first * ledger.RUNG ** max(sorted(scores), key=scores.get)

    def chosen(self, method: str, schedule: str = "uniform") -> float:
        strength = ledger.chosen_strength(self.regime.name, method, schedule)
        if strength is None:
            raise RuntimeError(f"In {self.regime.name}, {method} {schedule} is best on the edge of its grid.")
        return strength

    def match_drift(self, seed: int, method: str, schedule: str) -> None:
        """Run the schedule on both sides of the drift that uniform weights have at their best strength."""
        drift = self.run(seed, method, "uniform", self.chosen(method))["drift"]
        runs = [self.run(seed, method, schedule, self.chosen(method, schedule))]
        while ledger.loss_at_drift(runs, drift) is None and len(runs) < MOST_RUNGS:
            factor = 3 if runs[-1]["drift"] > drift else 1 / 3
            runs.append(self.run(seed, method, schedule, factor * runs[-1]["strength"]))

    def pilot(self) -> None:
        self.run(PILOT_SEED, "start")
        self.run(PILOT_SEED, "plain")
        for method, schedules in SCHEDULES.items():
            best = self.search(method, "uniform", FIRST_STRENGTHS[method])
            for schedule in schedules[1:]:
                self.search(method, schedule, best)
        if self.regime.with_replay:
            self.search("replay", "uniform", FIRST_STRENGTHS["replay"])

    def test(self, seed: int) -> None:
        for method in ("start", "plain", "frozen", "kronecker"):
            self.run(seed, method)
        for method, schedules in SCHEDULES.items():
            for schedule in schedules:
                self.run(seed, method, schedule, self.chosen(method, schedule))
        self.match_drift(seed, "l2", "β = 1")

    def test_swing_and_replay(self, seed: int) -> None:
        for schedule in ("α = 1/4", "α = 8"):
            self.run(seed, "fisher", schedule, self.chosen("fisher"))
        if self.regime.with_replay:
            for method in ("fisher", "replay"):
                self.run(seed, method, strength=self.chosen(method))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--regimes", nargs="+", choices=REGIMES, default=list(REGIMES))
    names = parser.parse_args().regimes
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in names:
        study = Study(REGIMES[name])
        study.pilot()
        for seed in MANY_SEEDS:
            if seed in SEEDS:
                study.test(seed)
            if not study.regime.is_language_model:
                study.test_swing_and_replay(seed)


if __name__ == "__main__":
    main()
