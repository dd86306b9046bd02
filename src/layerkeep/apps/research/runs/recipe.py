"""The recipe: all that decides the numbers of a run. docs/reference/recipes.md describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from layerkeep.apps.research.datasets.streams import Scenario, StreamKind
from layerkeep.data.encoders import Augmentation
from layerkeep.protection.importances.registry import IMPORTANCES, names_with
from layerkeep.system.errors import LayerkeepError, unknown_choice

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]

_DATA_SETS = ("cifar100", "mnist", "digits", "imagenet-r", "pacs", "text5")


class RecipeTable(BaseModel):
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

    def _is_changed(self, key: str) -> bool:
        return bool(getattr(self, key) != type(self).model_fields[key].default)

    def _at_most_one(self, first: str, second: str) -> None:
        if getattr(self, first) is not None and getattr(self, second) is not None:
            raise ValueError(f"Give {first} or {second}, not both.")


class Data(RecipeTable):
    name: str | list[str]
    tasks: Count | None = None
    stream: StreamKind = "split"
    scenario: Scenario = "task"
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1
    train_per_class: Count | None = None
    test_per_class: Count | None = None
    increment: Count | None = None
    class_order: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    image_size: Count | None = None
    augment: list[Augmentation] = []
    max_length: Annotated[int, Field(gt=2)] = 128
    input_column: str | None = None
    label_column: str | None = None

    @property
    def is_own(self) -> bool:
        return self.name not in _DATA_SETS

    @field_validator("name", mode="before")
    @classmethod
    def _known_or_a_source(cls, name: Any) -> Any:
        if isinstance(name, list) and name and all(isinstance(source, str) for source in name):
            if known := [source for source in name if source in _DATA_SETS]:
                raise ValueError(f"A list is for your own data. Give {known[0]!r} alone, or './{known[0]}'.")
        # A bare word is kept for data sets, so that a later one never hides a user's folder.
        elif name not in _DATA_SETS and not (isinstance(name, str) and set(name) & set("./\\")):
            raise ValueError(f"{unknown_choice('value', name, _DATA_SETS)} Or give a path, as in './photos'.")
        return name

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.stream != "split" and (self.increment is not None or self.class_order is not None):
            raise ValueError("increment and class_order are for the stream 'split'. Remove them.")
        if self.stream != "domains" and self.tasks is None and self.increment is None:
            raise ValueError("Give the number of tasks as tasks, or the classes of each as increment.")
        if not self.is_own:
            if self.input_column or self.label_column:
                raise ValueError("input_column and label_column are for your own data. Remove them.")
            self.check_kind(is_text=self.name == "text5")
        return self

    def check_kind(self, is_text: bool) -> None:
        if is_text and (self.image_size or self.augment):
            raise LayerkeepError("image_size and augment are for images. Remove them.")
        if not is_text and self._is_changed("max_length"):
            raise LayerkeepError("max_length is for text. Remove it.")


class Cnn(RecipeTable):
    name: Literal["small-cnn", "medium-cnn"]


class Mlp(RecipeTable):
    name: Literal["mlp"]
    hidden: Annotated[list[Count], Field(min_length=1)] = [400, 400]


class ResNet(RecipeTable):
    name: Literal["resnet18", "resnet50"]
    width: Count = 64


class Pretrained(RecipeTable):
    name: Literal["pretrained"]
    source: Annotated[str, Field(min_length=1)]
    weights: str | None = None
    reset_final_norm: bool = False


class Training(RecipeTable):
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Positive
    lr_decay: Literal["none", "cosine", "step"] = "none"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegative = 0.0
    batch_size: Count = 64
    epochs: Count | None = None
    steps: Count | None = None
    first_epochs: Count | None = None
    first_steps: Count | None = None
    lr_drop_at: Annotated[float, Field(gt=0, le=1)] = 0.9
    backbone_factor: NonNegative | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("Give the length of a task as epochs or as steps.")
        if self.lr_decay != "step" and self._is_changed("lr_drop_at"):
            raise ValueError("lr_drop_at needs lr_decay = 'step'. Set that, or remove it.")
        self._at_most_one("epochs", "steps")
        self._at_most_one("first_epochs", "first_steps")
        return self

    def steps_for(self, task: int, batches_per_epoch: int) -> int:
        epochs, steps = self.epochs, self.steps
        if task == 0 and (self.first_epochs or self.first_steps):
            epochs, steps = self.first_epochs, self.first_steps
        return steps or (epochs or 0) * batches_per_epoch


class UniformSchedule(RecipeTable):
    name: Literal["uniform"]


class GeometricSchedule(RecipeTable):
    name: Literal["geometric"]
    alpha: Positive


class LinearSchedule(RecipeTable):
    name: Literal["linear"]
    last: NonNegative


class StepSchedule(RecipeTable):
    name: Literal["step"]
    after: int
    weight: NonNegative


class MeasuredSchedule(RecipeTable):
    name: Literal["measured"]
    beta: float
    remeasure: bool = True


class ExplicitSchedule(RecipeTable):
    name: Literal["explicit"]
    weights: dict[str, NonNegative]


Schedule = Annotated[
    UniformSchedule | GeometricSchedule | LinearSchedule | StepSchedule | MeasuredSchedule | ExplicitSchedule,
    Field(discriminator="name"),
]


class BaselineTable(RecipeTable):
    name: Literal["finetune", "frozen", "joint", "nearest-mean", "learn"]


class ReplayTable(RecipeTable):
    name: Literal["replay"]
    memory: Count
    replayed: Count | None = None


class AligningTable(RecipeTable):
    schedule: Schedule = UniformSchedule(name="uniform")
    alignment_epochs: Annotated[int, Field(ge=0)] = 5
    alignment_lr: Annotated[float, Field(gt=0, le=1e30)] = 0.01


class SlcaTable(AligningTable):
    name: Literal["slca"]
    layers: str | dict[str, list[str]] = "block"


class TunaTable(AligningTable):
    name: Literal["tuna"]
    rank: Count = 16
    orthogonality: NonNegative = 1e-3


class Protection(RecipeTable):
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

    @model_validator(mode="after")
    def _exact_fits(self) -> Self:
        method = IMPORTANCES.get(self.importance or "kronecker")
        if self.exact and method and not method.takes_exact:
            raise ValueError(f"exact is for {names_with('takes_exact')}, not {self.importance!r}. Remove it.")
        return self


class Profiling(RecipeTable):
    """When to measure the layer profile, and the arguments of `profile`."""

    after: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = [1]
    layers: str | dict[str, list[str]] = "block"
    samples: Count = 128
    batches: Count = 1
    coupling: Literal["adjacent", "all"] | None = None
    proxies: bool = False


class Recipe(RecipeTable):
    seed: Annotated[int, Field(ge=0)] = 0
    data: Data
    model: Annotated[Cnn | Mlp | ResNet | Pretrained, Field(discriminator="name")]
    training: Training | None = None
    method: Annotated[BaselineTable | ReplayTable | SlcaTable | TunaTable, Field(discriminator="name")] = (
        BaselineTable(name="finetune")
    )
    protection: Protection | None = None
    profile: Profiling | None = None

    @property
    def encodes_inputs(self) -> bool:
        """Whether each input is decoded, resized or tokenised on its own, which loader workers speed up."""
        data = self.data
        is_stored_ready = data.name in ("cifar100", "mnist", "digits") and not (
            data.image_size or data.augment
        )
        return isinstance(self.model, Pretrained) or not is_stored_ready

    @property
    def backbone_lr(self) -> float:
        assert self.training is not None
        factor = self.training.backbone_factor
        if factor is None:
            factor = 0.01 if isinstance(self.method, SlcaTable) else 1.0
        return self.training.lr * factor

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        method = self.method.name
        if self.protection is not None and method not in ("finetune", "replay", "slca"):
            raise ValueError(
                f"The method {method!r} leaves nothing to protect. "
                "Remove the [protection] table, or set method.name to 'finetune', 'replay' or 'slca'."
            )
        if self.training is None and method not in ("nearest-mean", "learn"):
            raise ValueError(f"The method {method!r} needs a [training] table. Add it.")
        if isinstance(self.method, AligningTable) and self.data.scenario != "class":
            raise ValueError(f"The method {method!r} learns new classes. Set data.scenario to 'class'.")
        if self.data.name == "text5":
            self.check_kind(is_text=True)
        return self

    def check_kind(self, is_text: bool) -> None:
        """Whether a user's own data is text shows only once it is read."""
        self.data.check_kind(is_text)
        if is_text and not isinstance(self.model, Pretrained):
            raise LayerkeepError(
                "Text needs a pretrained model. Set model.name to 'pretrained', with a source."
            )
