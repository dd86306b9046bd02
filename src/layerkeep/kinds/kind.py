"""The four questions that a kind of model answers."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from layerkeep.adapters.variants import inner_model
from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import TARGET_KEYS
from layerkeep.calling.prediction import Prediction, output_tensor
from layerkeep.system.errors import LayerkeepError

NEEDS_OLD_INPUTS = (
    "Only a language model can write its own old data. Give some inputs of the kind that the base was made "
    "for (--old DATA). They need no labels."
)


class Kind:
    """Each answer here is the plainest one. A kind overrides those that differ."""

    name: ClassVar[str]
    """As in "the base is not a classifier"."""

    def __init__(self, config: Any) -> None:
        self.config = config
        """The Transformers configuration by which the model was recognised, if any."""

    # 1. Is this model mine, and with which class is it loaded?

    endings: ClassVar[tuple[str, ...]] = ()
    """Of the names of its classes in Transformers."""
    reads_rows: ClassVar[bool] = False
    """Whether the commands read its data as texts and conversations to learn, and not as examples."""

    @classmethod
    def owns(cls, architecture: str, config: Any) -> bool:
        return architecture.endswith(cls.endings)

    def auto_class(self, content: str) -> str | None:
        """The loader for data that is "text", "image" or "array". With None, the commands refuse."""
        return None

    # 2. Which outputs count, at which positions, under which likelihood?

    writes_text: ClassVar[bool] = False
    """Whether its outputs are a vocabulary, and not classes. A sample then has many scored tokens."""

    @property
    def likelihood(self) -> str | None:
        """None leaves it to the shapes of the outputs and the targets."""
        return None

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords with which the model is called."""
        return {key: value for key, value in inputs.items() if key not in TARGET_KEYS}

    def outputs(self, result: Any) -> Tensor:
        """What counts of the model's result, with the samples first."""
        return output_tensor(result)

    def targets(self, batch: Mapping[str, Any]) -> Any:
        """For a batch without labels. A position whose target is -100 does not count."""
        return None

    def mask(self, batch: Mapping[str, Any]) -> Tensor | None:
        """Which positions of the outputs are real, and not padding."""
        return batch.get("attention_mask")

    # 3. What stands in for the old data?

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        """Batches of inputs on which `model`, as it is now, shows what it knows, near the `new` task's."""
        raise LayerkeepError(NEEDS_OLD_INPUTS)

    # 4. How is an answer shown to a person?

    score: ClassVar[str] = "accuracy"
    """What an audit reports where the data has labels: "accuracy" or "perplexity"."""

    def shown_input(self, sample: Mapping[str, Any], tokenizer: Any, targets: Any, from_end: int) -> str:
        """The text of one sample, whose scored position that is `from_end` from the last changed most."""
        return str(tokenizer.decode(sample["input_ids"][is_attended(sample)], skip_special_tokens=True))

    def shown_answer(
        self, prediction: Prediction, outputs: Tensor, tokenizer: Any, classes: Sequence[str] | None
    ) -> str:
        """What the model says at one scored position, given its `outputs` there."""
        if prediction.likelihood == "gaussian":
            return ", ".join(f"{value:.3g}" for value in outputs[:3].tolist())
        chances = outputs.sigmoid() if prediction.likelihood == "bernoulli" else outputs.softmax(0)
        best = int(chances.argmax())
        if classes and best < len(classes):
            name = classes[best]
        else:
            name = repr(tokenizer.decode([best])) if self.writes_text and tokenizer is not None else str(best)
        return f"{name} ({chances[best]:.0%})"


def is_attended(sample: Mapping[str, Tensor]) -> Tensor:
    return sample.get("attention_mask", sample["input_ids"] >= 0) != 0


def takes(model: Any, keyword: str) -> bool:
    """Whether the forward method of the model, or of the one inside PEFT, names that argument."""
    return keyword in inspect.signature(type(inner_model(model)).forward).parameters
