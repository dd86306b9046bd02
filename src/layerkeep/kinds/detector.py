"""Object detectors, which give a class and a box for each of their queries."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Objective
from layerkeep.kinds.kind import Kind, class_name

_BOX_DEVIATION = 0.1  # of the image's side
_WITH_A_CLASS_FOR_NOTHING = ("detr", "table-transformer", "yolos")
_LEAST_CHANCE = 0.5
_MOST_SHOWN = 4


class Detector(Kind):
    name = "detector"
    endings = ("ForObjectDetection",)
    content = "image"
    reads_labels = False

    def auto_class(self, content: str) -> str:
        return "AutoModelForObjectDetection"

    @property
    def likelihood(self) -> str:
        return "categorical+gaussian" if self._chooses_one else "bernoulli+gaussian"

    @property
    def _chooses_one(self) -> bool:
        return self.config.model_type in _WITH_A_CLASS_FOR_NOTHING

    def outputs(self, result: Any) -> Sequence[Tensor]:
        return result.logits, result.pred_boxes / _BOX_DEVIATION

    def whole_answer(
        self, objective: Objective, sample: Batch, tokenizer: Any, classes: Sequence[str] | None
    ) -> str | None:
        """The surest objects, each with the centre of its box."""
        logits, boxes = (part[0].float() for part in objective.predict(sample).parts)
        chances, numbers = (logits.softmax(1)[:, :-1] if self._chooses_one else logits.sigmoid()).max(1)
        surest = [at for at in chances.argsort(descending=True).tolist() if chances[at] >= _LEAST_CHANCE]
        centres = (boxes[:, :2] * _BOX_DEVIATION).tolist()
        found = [
            "{} at ({:.2f}, {:.2f})".format(class_name(int(numbers[at]), classes), *centres[at])
            for at in surest[:_MOST_SHOWN]
        ]
        return ", ".join(found) or "nothing"
