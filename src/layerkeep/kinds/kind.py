"""The four questions that a kind of model answers."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from torch import Tensor, nn

from layerkeep.adapters.names import is_adapter_part, is_copy
from layerkeep.adapters.variants import inner_model
from layerkeep.calling.batches import Batch
from layerkeep.calling.likelihoods import Categorical
from layerkeep.calling.objective import TARGET_KEYS, Objective
from layerkeep.calling.prediction import Prediction, output_tensor
from layerkeep.kinds.stand_ins import divided, some_of
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.wrappers import unwrap

Content: TypeAlias = Literal["text", "image", "audio"] | None

_LONGEST_MADE_TEXT = 64
NEEDS_OLD_INPUTS = (
    "Only a language model or an embedder of text can do without any data. Give some inputs of the kind that "
    "the base was made for (--old DATA, or data=). They need no labels."
)


class Kind:
    """Each answer here is the plainest one. A kind overrides those that differ."""

    name: ClassVar[str]
    """As in "the base is not a classifier"."""

    def __init__(self, config: Any) -> None:
        self.config = config
        """The Transformers configuration by which the model was recognised, if any."""

    # 1. Is this model mine, with which class is it loaded, and how do the commands read its data?

    endings: ClassVar[tuple[str, ...]] = ()
    """Of the names of its classes in Transformers."""
    peft_task: ClassVar[str | None] = None
    """PEFT's name for an adapter that brings such a head to a base without one."""
    reads_rows: ClassVar[bool] = False
    """Whether the commands read its data as texts and conversations to learn, and not as examples."""
    content: ClassVar[Content] = None
    """What its inputs are. With None, the data tells, and may have labels."""
    input_columns: ClassVar[tuple[str, ...]] = ()
    """Names for the column of inputs, which go before the usual ones."""
    text_columns: ClassVar[tuple[str, ...]] = ()
    """Names for the column of a text that goes with each input."""

    @classmethod
    def owns(cls, architecture: str, config: Any) -> bool:
        return architecture.endswith(cls.endings)

    def preprocessor(self, content: str) -> str:
        """What prepares such data: "tokenizer", "image processor", or a "processor" that has several."""
        if content == "audio" or (self.content == "image" and self.text_columns):
            return "processor"
        return "image processor" if content == "image" else "tokenizer"

    def auto_class(self, content: str) -> str | None:
        """The loader for data that is "text", "image", "audio" or "array". With None, the commands refuse."""
        return None

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        """A batch of `inputs`, with any `texts` that go with them. Texts are cut to `longest` tokens."""
        if self.content == "image":
            return dict(processor(inputs, return_tensors="pt"))
        return tokenized(processor, inputs, texts, longest)

    # 2. Which outputs count, at which positions, under which likelihood?

    writes_text: ClassVar[bool] = False
    """Whether its outputs are a vocabulary, and not classes. A sample then has many scored tokens."""
    has_classes: ClassVar[bool] = False
    """Whether its last layer has a row for each class, so that a merge can join unlike sets of them."""
    reads_labels: ClassVar[bool] = True
    """Whether a batch's labels are targets for its outputs."""
    label_keys: ClassVar[tuple[str, ...]] = TARGET_KEYS
    """What a batch holds only for the loss."""

    @property
    def likelihood(self) -> str | None:
        """None leaves it to the shapes of the outputs and the targets."""
        return None

    def allows(self, likelihood: str | None) -> bool:
        """Whether the model is still of this kind if the user names that likelihood."""
        return likelihood in (None, self.likelihood or likelihood)

    def usual_likelihood(self, outputs: Tensor, targets: Any) -> str | None:
        """For when the shapes do not tell."""
        return None

    def may_be_logits(self, outputs: Tensor) -> bool:
        return True

    def is_incomplete(self, batch: Batch) -> bool:
        """Whether the batch has to be `completed` before the model can be scored on it."""
        return False

    def completed(self, model: nn.Module, batch: Batch) -> Batch:
        return batch

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords with which the model is called."""
        return {key: value for key, value in inputs.items() if key not in self.label_keys}

    def call(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        try:
            inspect.signature(model.forward).bind(**arguments)
        except TypeError as error:
            raise LayerkeepError(
                f"The model cannot be called with the batch's keys {list(arguments)}: {error}. "
                "Pass forward=lambda model, batch: ... to say how it is called."
            ) from error
        return model(**arguments)

    def outputs(self, result: Any) -> Tensor | Sequence[Tensor]:
        """What counts of the model's result, with the samples first. Several take a likelihood "a+b"."""
        return output_tensor(result)

    @property
    def has_own_outputs(self) -> bool:
        """Then only the whole model is of this kind, and not a user's module that holds one."""
        return type(self).outputs is not Kind.outputs

    def without_padding(self, outputs: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """For own outputs on which padding bears otherwise than by positions that do not count."""
        return outputs

    def targets(self, batch: Mapping[str, Any]) -> Any:
        """For a batch without labels. A position whose target is -100 does not count."""
        return None

    def mask(self, batch: Mapping[str, Any]) -> Tensor | None:
        """Which positions are real, and not padding."""
        return batch.get("attention_mask")

    def at_positions(self, by_position: Tensor, outputs: Tensor) -> Tensor:
        """Targets or a mask, at the positions of the outputs, if those are not the inputs'."""
        return by_position

    # 3. What stands in for the old data?

    needs_data: ClassVar[bool] = True
    """Whether its stand-ins can be made only from a new task's inputs."""

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        """Batches of inputs on which `model`, as it is now, shows what it knows, near the `new` task's."""
        if new is None or self.config is None:
            raise LayerkeepError(NEEDS_OLD_INPUTS)
        _warn_of_a_new_head(model)
        return divided(self.held(model, some_of(new, samples, seed)), seed, has_near=True)

    def held(self, model: nn.Module, batches: Iterable[Batch]) -> list[Batch]:
        """A task's batches, as inputs on which the model's present outputs are to be held."""
        return [self.arguments(model, each) if isinstance(each, Mapping) else each for each in batches]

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
        is_choice = isinstance(prediction.family, Categorical)
        if not is_choice and prediction.likelihood != "bernoulli":
            return ", ".join(f"{value:.3g}" for value in outputs[:3].tolist())
        chances = outputs.softmax(0) if is_choice else outputs.sigmoid()
        best = int(chances.argmax())
        is_token = self.writes_text and tokenizer is not None and not (classes and best < len(classes))
        name = repr(tokenizer.decode([best])) if is_token else class_name(best, classes)
        return f"{name} ({chances[best]:.0%})"

    def whole_answer(
        self, objective: Objective, sample: Batch, tokenizer: Any, classes: Sequence[str] | None
    ) -> str | None:
        """All that the model says to a batch of one sample. None where `shown_answer` is all."""
        return None


def unloaded_weights(model: nn.Module) -> dict[str, Tensor]:
    """Those that a pretrained model's checkpoint lacked, with any copies that PEFT trains in their place."""
    weights = {
        name: value
        for name, value in stock_model(model).named_parameters()
        if not (is_adapter_part(name) or "pooler" in name)  # a pooler is often missing, and unused
    }
    new = {name: value for name, value in weights.items() if not getattr(value, "_is_hf_initialized", False)}
    return new if len(new) < len(weights) / 2 and not all(map(is_copy, new)) else {}


def _warn_of_a_new_head(model: nn.Module) -> None:
    """Only constant biases would show that it has not been trained since it was loaded."""
    if new := unloaded_weights(model):
        warn(
            f"{min(new)} was not in the model's checkpoint. If it is still untrained, holding its outputs "
            'only slows its learning. Then pass likelihood="cosine", which holds the body under it instead.'
        )


def class_name(number: int, classes: Sequence[str] | None) -> str:
    return classes[number] if classes and number < len(classes) else str(number)


def is_attended(sample: Mapping[str, Tensor]) -> Tensor:
    return sample.get("attention_mask", sample["input_ids"] >= 0) != 0


def longest_text(config: Any, most: int | None = _LONGEST_MADE_TEXT) -> int | None:
    """In tokens. Some models reserve two of their positions."""
    positions = getattr(config and config.get_text_config(), "max_position_embeddings", None) or 0
    return min(filter(None, (most, max(0, positions - 2))), default=None)


def stock_model(model: nn.Module) -> Any:
    """The model inside any wrappers of torch's and PEFT's."""
    return inner_model(unwrap(model))


def takes(model: Any, keyword: str) -> bool:
    """Whether the forward method of the model, or of the one inside PEFT, names that argument."""
    return keyword in inspect.signature(type(inner_model(model)).forward).parameters


def text_tokenizer(tokenizer: Any) -> Any:
    """The one that is given, or that a processor holds."""
    found = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(found, "all_special_ids"):
        raise LayerkeepError(
            "Without old data, texts stand in for it, which takes the model's tokenizer. Pass tokenizer=."
        )
    return found


def tokenized(
    tokenizer: Any, texts: list[str], seconds: list[str] | None = None, longest: int | None = None
) -> dict[str, Tensor]:
    options = {"padding": True, "truncation": bool(longest), "max_length": longest, "return_tensors": "pt"}
    return dict(text_tokenizer(tokenizer)(texts, seconds, **options))
