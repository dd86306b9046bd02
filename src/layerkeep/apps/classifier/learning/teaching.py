"""One update: from a learner and new data to the learner that knows it too."""

import itertools
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.apps.classifier.heads.fitting import Setting, cross_validate
from layerkeep.apps.classifier.heads.forecast import counting
from layerkeep.apps.classifier.heads.statistics import Statistics
from layerkeep.apps.classifier.learning import safety
from layerkeep.apps.classifier.learning.fine_tuning import BATCH_SIZE, fine_tune, moved_layers
from layerkeep.apps.classifier.learning.learner import Learner
from layerkeep.apps.classifier.learning.options import UpdateOptions
from layerkeep.apps.classifier.learning.reading import ProgressCallback, read_through
from layerkeep.apps.classifier.learning.reservoir import Reservoir
from layerkeep.apps.classifier.learning.summaries import summary_of
from layerkeep.apps.classifier.learning.validation import NewData
from layerkeep.data.examples import Examples
from layerkeep.data.samples import ExampleSamples
from layerkeep.system.devices import choose_device, derive_seed, keep_freed_memory, repeatable
from layerkeep.system.errors import LayerkeepError
from layerkeep.training.loop import DivergedError, Engine


@dataclass
class Update:
    learner: Learner
    examples: Examples
    options: UpdateOptions
    progress: ProgressCallback

    def __post_init__(self) -> None:
        self.start, self.model, self._number = (
            time.perf_counter(),
            self.learner.model,
            len(self.learner.knowledge.checksums),
        )
        self.engine = Engine(choose_device(self.options.device), BATCH_SIZE)
        self.examples = self.model.as_input(self.examples)
        keep_freed_memory()
        self.model.to(self.engine.device)

    def seed(self, purpose: str) -> int:
        return derive_seed(self.options.seed, purpose, self._number)

    def samples(self, groups: Tensor) -> ExampleSamples:
        return ExampleSamples(self.examples, torch.arange(self.examples.count), groups, self.model.encoder)

    def remember(self, groups: Tensor, checksum: bytes) -> None:
        """The data's checksum and scale, the samples for replay, and after training the Keeper's state."""
        learner, samples, seed = self.learner, self.samples(groups), self.seed("remembering")
        knowledge = learner.knowledge
        self.model.keep_scale_of(self.examples)
        reservoir = knowledge.reservoir.offered(samples, self.options.replay, seed + 1)
        learner.knowledge = replace(
            knowledge, checksums=[*knowledge.checksums, checksum], reservoir=reservoir
        )
        if self.options.epochs:
            learner.protection.consolidate(
                self.model, self.engine, samples, seed, "Protecting", self.progress
            )
        learner.is_all_protected = bool(self.options.epochs)


def learn(update: Update) -> UpdateSummary:
    learner, model, examples, options = update.learner, update.model, update.examples, update.options
    before, labels = learner.knowledge, examples.label_sets()
    old = before.statistics.classes
    if not old and len(set(labels)) < 2:
        raise LayerkeepError(
            f"The data has only the class {', '.join(labels[0])!r}. A first update needs two or more."
        )
    reading = read_through(model, examples, update.progress)
    data = NewData.dealt(before, labels, reading, update.seed("validation"))
    features, statistics = reading.features, data.statistics(reading.features)
    checked = cross_validate(statistics)
    harm = list(safety.harm_warnings(before.statistics, statistics, checked.setting))
    # A trained backbone has seen every fold but the first.
    answers = data.answers(features, checked.setting, 1 if options.epochs else None)
    harm = harm or list(safety.contradiction_warnings(data, features, answers, checked.setting))
    frozen, drift, moved = data.accuracy(answers), 0.0 if old else None, {}

    if options.epochs:
        moved = _train(update, data, features, options.epochs)
        drift = learner.protection.keeper(model).forecast().total if old else None
        learner.shared_backbone, learner.knowledge = None, before.after_training()
        features = read_through(model, examples, update.progress, "Reading again").features
        statistics = data.statistics(features)
        checked = cross_validate(statistics)
        answers = data.answers(features, checked.setting, 1)

    statistics = _rescaled(statistics, data, features)
    mistakes = counting(before.mistakes, data.earlier, statistics, checked.setting, data.groups, answers)
    learner.knowledge = replace(learner.knowledge, mistakes=mistakes).recognising(
        reading.fingerprints, labels
    )
    if options.epochs:
        learner.use_linear_head(statistics)
    update.remember(data.groups, reading.checksum)
    learner.refit(statistics, checked)

    names = {name for own in labels for name in own}
    accuracy, held = data.accuracy(answers), int((answers >= 0).sum())
    warnings = itertools.chain(
        safety.repetition_warnings(before, reading, labels),
        harm,
        safety.drift_warnings(drift, options.budget),
        safety.accuracy_warnings(accuracy, frozen, held, len(names)),
    )
    return summary_of(
        learner.knowledge,
        checked,
        old,
        names,
        update.start,
        warnings,
        samples=examples.count,
        validation_samples=held,
        validation_accuracy=accuracy,
        drift=drift,
        moved_layers=moved,
        backbone="trained" if options.epochs else "frozen",
    )


def _train(update: Update, data: NewData, features: Tensor, epochs: int) -> dict[str, float]:
    """Against the linear head of the data that is not held out. Returns how the layers moved."""
    learner, model, options, keeper = update.learner, update.model, update.options, None
    if data.earlier.groups:
        if not learner.is_all_protected:
            # The data of an update that did not train was not measured. The new inputs stand in for it.
            learner.use_linear_head(data.earlier)
            inputs, seed = update.samples(torch.zeros_like(data.groups)), update.seed("catching up")
            learner.protection.consolidate(model, update.engine, inputs, seed, "Measuring", update.progress)
        keeper = learner.protection.keeper(model)
        keeper.budget = options.budget
    learner.use_linear_head(_rescaled(data.statistics(features, without_fold=0), data, features))
    reservoir = Reservoir.empty() if options.replay == 0 else learner.knowledge.reservoir
    samples, seed = update.samples(data.groups).part(~data.left_out[0]), update.seed("training")

    def report(step: int, steps: int, loss: float) -> None:
        update.progress("Training", step, steps, f"loss {loss:.3f}")

    with moved_layers(model) as moved, repeatable(seed, update.engine.device):
        try:
            fine_tune(model, keeper, update.engine, samples, reservoir, epochs, seed, report)
        except DivergedError as error:
            raise LayerkeepError(
                "Training diverged. Learn without --epochs, or from another model."
            ) from error
    return moved


def _rescaled(statistics: Statistics, data: NewData, features: Tensor) -> Statistics:
    """Where the statistics cannot tell how sure the head may be, the held-out samples have their say."""
    if not statistics.pooled or not data.held.any():
        return statistics
    scores = data.scores(features, Setting())
    return replace(statistics, pooled=statistics.pooled.validated(scores, data.groups[data.held]))
