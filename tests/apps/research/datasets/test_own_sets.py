import pytest
from saved_data import png, write
from tiny_recipes import tiny_recipe

from layerkeep import LayerkeepError
from layerkeep.apps.research.datasets.own_sets import load_own
from layerkeep.apps.research.runs.runner import run_recipe

pytestmark = pytest.mark.usefixtures("empty_folder")


def write_classes(folder, count=10, **shades):
    for name, shade in shades.items():
        for number in range(count):
            write(f"{folder}/{name}/{number}.png", png(shade + number))


def own_recipe(**data):
    return tiny_recipe({"data": data, "training.batch_size": 8, "training.steps": 10})


def test_a_recipe_learns_two_sources_in_turn_and_resumes_only_on_the_same_samples():
    write_classes("january", dark=0, light=240)
    write_classes("february", dark=20, light=220)
    # The table meets the classes in the other order.
    rows = [f"february/{name}/{number}.png,{name}\n" for name in ("light", "dark") for number in range(10)]
    write("february.csv", "image,label\n" + "".join(rows))
    recipe = own_recipe(name=["./january", "february.csv"], stream="domains", scenario="domain", image_size=4)
    assert run_recipe(recipe, out="run", device="cpu").test.accuracy_matrix[-1] == [1, 1]
    write("january/dark/0.png", png(9))
    with pytest.raises(LayerkeepError, match="another copy of the data"):
        run_recipe(recipe, out="run", device="cpu")


def test_the_test_data_is_the_sources_own_or_every_fifth_sample():
    write_classes("split/train", 3, cat=0, dog=10)
    write_classes("split/test", 1, cat=20, dog=30)
    write_classes("whole", 6, ant=40, dog=50)
    dataset = load_own(["./split", "./whole"], None, None)
    test = dataset.test
    assert [test.read(index).getpixel((0, 0))[0] for index in range(6)] == [20, 30, 40, 45, 50, 55]
    assert (dataset.classes, test.labels.tolist()) == (3, [0, 1, 2, 2, 1, 1])
    assert dataset.train.domains.tolist() == [0] * 6 + [1] * 8


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"name": "photos"}, "Or give a path, as in './photos'"),
        ({"name": ["digits", "./photos"]}, "A list is for your own data"),
        ({"name": "digits", "label_column": "y"}, "are for your own data"),
        ({"name": "t.csv"}, "Name their column with data.label_column"),
        ({"name": "t.csv", "label_column": "team"}, "Text needs a pretrained model"),
        ({"name": "./few"}, "'cat' of ./few lacks training or test samples"),
    ],
)
def test_a_mistake_is_named(data, message):
    write("t.csv", "text,team\n" + "a,x\nb,y\n" * 5)
    write_classes("few", 1, cat=0)
    with pytest.raises(LayerkeepError, match=message):
        run_recipe(own_recipe(tasks=1, **data), out="run", device="cpu")
