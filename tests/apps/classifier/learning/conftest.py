import copy

import pytest
from tiny_model_folders import rows_of, save_start

from layerkeep.apps.classifier.learning.learner import Learner
from layerkeep.apps.classifier.learning.options import UpdateOptions
from layerkeep.apps.classifier.learning.teaching import Update, learn
from layerkeep.apps.classifier.network.starting import open_classifier


@pytest.fixture(scope="session")
def untaught(tmp_path_factory):
    """Gives a new learner."""
    root = tmp_path_factory.mktemp("starts")
    models = {kind: open_classifier(save_start(kind, root / kind), kind) for kind in ("image", "text")}
    return lambda kind="image": Learner(copy.deepcopy(models[kind]))


@pytest.fixture
def learner(request, untaught):
    return untaught(getattr(request, "param", "image"))


@pytest.fixture
def teach():
    def teach(learner, data, each=10, step=learn, **settings):
        """`data` is examples, or colours as for `write_data`."""
        examples = rows_of(learner.model.kind, data, each) if isinstance(data, list | dict) else data
        return step(Update(learner, examples, UpdateOptions(device="cpu", **settings), lambda *_: None))

    return teach
