"""The recipe: all that decides the numbers of a run. docs/recipes.md describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from layerkeep.data.streams import Scenario, StreamKind
from layerkeep.errors import unknown_choice

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


class Section(BaseModel):
    """A table of a recipe. It converts no types, and names the nearest valid key for an unknown one."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            for key in table:
                if key not in cls.model_fields:
                    raise unknown_choice("key", key, cls.model_fields)
        return table

    def _at_most_one(self, first: str, second: str) -> None:
        if getattr(self, first) is not None and getattr(self, second) is not None:
            raise ValueError(f"Give {first} or {second}, not both.")


class Data(Section):
    name: Literal["cifar100", "mnist", "digits"]
    tasks: Count
    stream: StreamKind = "split"
    scenario: Scenario = "task"
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1
    train_per_class: Count | None = None
    test_per_class: Count | None = None


class Cnn(Section):
    name: Literal["small-cnn", "medium-cnn"]


class Mlp(Section):
    name: Literal["mlp"]
    hidden: Annotated[list[Count], Field(min_length=1)] = [400, 400]


class Training(Section):
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Positive
    lr_decay: Literal["none", "cosine"] = "none"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegative = 0.0
    batch_size: Count = 64
    epochs: Count | None = None
    steps: Count | None = None
    first_epochs: Count | None = None
    first_steps: Count | None = None

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("Give the length of a task as epochs or as steps.")
        self._at_most_one("epochs", "steps")
        self._at_most_one("first_epochs", "first_steps")
        return self

    def steps_for(self, task: int, batches_per_epoch: int) -> int:
        epochs, steps = self.epochs, self.steps
        if task == 0 and (self.first_epochs or self.first_steps):
            epochs, steps = self.first_epochs, self.first_steps
        return steps or (epochs or 0) * batches_per_epoch


class Method(Section):
    name: Literal["finetune", "frozen", "joint"] = "finetune"


class UniformSchedule(Section):
    name: Literal["uniform"]


class GeometricSchedule(Section):
    name: Literal["geometric"]
    alpha: Positive


class LinearSchedule(Section):
    name: Literal["linear"]
    last: NonNegative


class StepSchedule(Section):
    name: Literal["step"]
    after: int
    weight: NonNegative


class MeasuredSchedule(Section):
    name: Literal["measured"]
    beta: float
    remeasure: bool = True


class ExplicitSchedule(Section):
    name: Literal["explicit"]
    weights: dict[str, NonNegative]


Schedule = Annotated[
    UniformSchedule | GeometricSchedule | LinearSchedule | StepSchedule | MeasuredSchedule | ExplicitSchedule,
    Field(discriminator="name"),
]


class Protection(Section):
    """The arguments of `Keeper` and of `consolidate`, which check them. One left out keeps their default."""

    importance: str | None = None
    schedule: Schedule | None = None
    strength: NonNegative | None = None
    budget: Positive | None = None
    layers: str | dict[str, list[str]] | None = None
    decay: float | None = None
    anchor: str | None = None
    batchnorm: str | None = None
    samples: Count | None = None
    exact: bool | None = None


class Recipe(Section):
    seed: Annotated[int, Field(ge=0)] = 0
    data: Data
    model: Annotated[Cnn | Mlp, Field(discriminator="name")]
    training: Training
    method: Method = Method()
    protection: Protection | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.protection is not None and self.method.name != "finetune":
            raise ValueError(
                f"The method {self.method.name!r} leaves nothing to protect. "
                "Remove the [protection] table, or set method.name to 'finetune'."
            )
        return self
