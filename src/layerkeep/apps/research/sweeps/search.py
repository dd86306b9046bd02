"""What `widen` and `drop` make of a plan, given the records so far.

Each arm's search is replayed from its start, and looks only at the runs that it has asked for by then. So
neither the order in which runs end nor spare records in a folder can change where it leads.
"""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from layerkeep.apps.research.sweeps.edges import edges
from layerkeep.apps.research.sweeps.jobs import Record
from layerkeep.apps.research.sweeps.plan import Plan, Setting, by_arm
from layerkeep.apps.research.sweeps.points import ROUNDING, direction
from layerkeep.apps.research.sweeps.widening import gentlest, settings_beyond

Lookup = Callable[[str], Record | None]


@dataclass(frozen=True)
class Search:
    plan: Plan
    """With the settings that were added and dropped so far."""
    wanted: list[str]
    """The runs that are certain to be needed, whether they have ended or not."""
    awaited: list[set[str]]
    """For each arm that has decisions left, the runs that its next one waits for."""


def search(start: Plan, record: Lookup) -> Search:
    """`start` is the plan as the recipe gives it."""
    if not start.is_adaptive:
        return Search(start, _seed_by_seed([setting.runs for setting in start.settings]), [])
    arms = [_Arm(start, settings, record) for settings in by_arm(start.settings).values()]
    awaited = [runs for arm in arms if (runs := arm.replay())]
    trials = [trial for arm in arms for trial in arm.trials]
    settings = [
        trial.setting.model_copy(update={"dropped_after": trial.seeds if trial.is_dropped else None})
        for trial in trials
    ]
    recipes = start.recipes | {name: recipe for arm in arms for name, recipe in arm.recipes.items()}
    wanted = [trial.setting.runs if start.drop is None else trial.runs for trial in trials]
    plan = start.model_copy(update={"settings": settings, "recipes": recipes})
    return Search(plan, _seed_by_seed(wanted), awaited)


def _seed_by_seed(runs: list[list[str]]) -> list[str]:
    """So that a sweep cut short has seen all of its grid."""
    seeds = range(max(map(len, runs)))
    return list(dict.fromkeys(own[seed] for seed in seeds for own in runs if seed < len(own)))


@dataclass(eq=False)
class _Trial:
    """A setting, and the number of seeds that it has been given."""

    setting: Setting
    seeds: int = 1
    is_dropped: bool = False

    @property
    def runs(self) -> list[str]:
        return self.setting.runs[: self.seeds]


class _Arm:
    def __init__(self, plan: Plan, settings: list[Setting], record: Lookup) -> None:
        self.trials = [_Trial(setting) for setting in settings]
        self.recipes = {name: plan.recipes[name] for setting in settings for name in setting.runs}
        self._plan, self._record = plan, record
        self._statuses: dict[str, str] = {}
        self._scores: dict[str, float] = {}
        self._widened: Counter[tuple[str, str]] = Counter()

    def replay(self) -> set[str]:
        """Go as far as the records reach, and return the runs that the next decision needs."""
        while not (missing := self._read()):
            sound = [trial for trial in self.trials if self._endings(trial) == {"finished"}]
            self._drop(sound)
            furthest = max((trial.seeds for trial in sound), default=0)
            going_on = [each for each in sound if not each.is_dropped and each.seeds < len(self._plan.seeds)]
            # A late setting catches up first, so that the best is found among equal numbers of seeds.
            late = [trial for trial in going_on if trial.seeds < furthest]
            if not late and self._widen(self._means(sound, furthest)):
                continue
            if not going_on:
                break
            for trial in late or going_on:
                trial.seeds += 1
        return missing

    def _read(self) -> set[str]:
        """Note how the runs asked for have ended, and return those that have not."""
        asked = [name for trial in self.trials for name in trial.runs]
        for name in asked:
            if name not in self._statuses and (record := self._record(name)):
                self._statuses[name] = record.status
                scores = record.history.results().validation if record.history else None
                if (value := getattr(scores, self._plan.metric, None)) is not None:
                    self._scores[name] = direction(self._plan.metric) * value
        return set(asked) - self._statuses.keys()

    def _endings(self, trial: _Trial) -> set[str]:
        return {self._statuses[name] for name in trial.runs}

    def _means(self, trials: list[_Trial], seeds: int) -> dict[_Trial, float]:
        """Over the first `seeds` seeds, for the trials that have a score on each."""
        scores = {
            trial: [self._scores[name] for name in trial.runs[:seeds] if name in self._scores]
            for trial in trials
        }
        return {trial: statistics.fmean(own) for trial, own in scores.items() if len(own) == seeds}

    def _drop(self, sound: list[_Trial]) -> None:
        """Decided anew each time, so that those who trailed a setting come back if it diverges later."""
        if self._plan.drop is None:
            return
        trailing: set[_Trial] = set()
        for seeds in {trial.seeds for trial in sound}:
            means = self._means(sound, seeds)
            least = max(means.values(), default=0.0) - self._plan.drop / 100 - ROUNDING
            trailing |= {trial for trial, mean in means.items() if trial.seeds == seeds and mean < least}
        for trial in self.trials:
            is_hopeless = trial in trailing or "diverged" in self._endings(trial)
            trial.is_dropped = is_hopeless and trial.seeds < len(self._plan.seeds)

    def _widen(self, means: dict[_Trial, float]) -> bool:
        """Add one value to one axis, if there is cause and room."""
        settings = [trial.setting for trial in self.trials]
        if means:
            # Of equals the first wins, and added settings come last. That ends the widening on a plateau.
            chosen = max(means, key=means.__getitem__).setting
            found = list(edges(chosen, settings))
        elif all("diverged" in self._endings(trial) for trial in self.trials):
            chosen, found = gentlest(settings)
        else:
            return False
        for edge in found:
            has_room = self._widened[edge.key, edge.side] < (self._plan.widen or 0)
            if has_room and (additions := settings_beyond(edge, chosen, settings, self.recipes)):
                self._widened[edge.key, edge.side] += 1
                for setting, recipes in additions:
                    self.trials.append(_Trial(setting))
                    self.recipes |= recipes
                return True
        return False
