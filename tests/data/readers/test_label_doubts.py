import json
import re

import numpy as np
import pytest
from saved_data import pairs, png, write

from layerkeep import LayerkeepError
from layerkeep.apps.classifier.learning.safety import class_warnings
from layerkeep.data.readers.labels import MAX_CLASSES

pytestmark = [pytest.mark.usefixtures("empty_folder"), pytest.mark.filterwarnings("error")]

TWINS = [("007", "7"), ("+2", "2"), ("01", "1.0"), ("TRUE", "true"), ("top-up", "top_up"), ("'a'", "a")]


def as_table(labels):
    return write("t.tsv", "text\tlabel\n" + "".join(f"a\t{label}\n" for label in labels))


def as_json(labels):
    return write("t.json", json.dumps([{"text": "a", "label": label} for label in labels]))


def as_arrays(labels):
    np.savez("t.npz", x=["a"] * len(labels), y=labels)
    return "t.npz"


def as_folders(labels):
    for label in labels:
        write(f"d/{label}/a.png", png(0))
    return "d"


@pytest.mark.parametrize("save", [as_table, as_json])
@pytest.mark.parametrize("twins", TWINS)
def test_two_spellings_are_two_classes_only_if_both_are_listed(twins, save):
    with pytest.raises(LayerkeepError, match=re.escape("{!r} and {!r}".format(*twins))):
        pairs(save(twins))
    write("classes.txt", "\n".join(twins))
    assert [label for _, label in pairs(save(twins))] == list(twins)


@pytest.mark.parametrize("twins", TWINS)
def test_a_later_update_that_respells_a_class_is_pointed_out(twins):
    (warning,) = class_warnings(twins[:1], {twins[1]: 9}, {})
    assert "are learned as two classes" in warning


@pytest.mark.parametrize(
    "labels", [[-1, 1], [-2, -1, 0, 1], ["A", "A-", "A+"], ["1-2", "12", "x", "y"], ["1.1", "11", "x", "y"]]
)
def test_classes_that_only_look_odd_pass_in_silence(labels):
    assert len(pairs(as_json(labels))) == len(labels)


@pytest.mark.parametrize("save", [as_table, as_json, as_arrays, as_folders])
@pytest.mark.parametrize(
    "labels", [[0, 1, -1], [1, 2, -100], [0.0, 1.0, -1.0], ["a", "b", "Unlabeled"], [-1]]
)
def test_a_mark_for_no_label_is_refused(labels, save):
    mark = str(labels[-1]).removesuffix(".0")
    with pytest.raises(LayerkeepError, match=f'label {mark}(.0)? often means "no label".* 1 of the samples'):
        pairs(save(labels))


@pytest.mark.parametrize("save", [as_table, as_json])
def test_a_column_of_ids_is_refused_unless_it_is_named(save):
    with pytest.raises(LayerkeepError, match="'label' gives 40 classes to 41 samples"):
        pairs(save([0, *range(40)]))
    assert len(pairs(save([*range(40)] * 2))) == 80
    assert len(pairs(save(range(40)), label_column="label")) == 40


@pytest.mark.parametrize("rows", ["a,1\nb,2\nTotal,3", "a,x\nb,y\nSum:,2", "a,x\nb,y\n2,Total"])
def test_a_row_of_totals_is_refused(rows):
    with pytest.raises(LayerkeepError, match="row 4 looks like a row of totals"):
        pairs(write("t.csv", f"text,label\n{rows}\n"))


@pytest.mark.parametrize("save", [as_table, as_arrays])
@pytest.mark.parametrize("spell", [int, "T{}".format])
def test_the_classes_have_a_limit(spell, save):
    with pytest.raises(LayerkeepError, match="10,001 classes, and the limit is 10,000"):
        pairs(save(list(map(spell, range(MAX_CLASSES + 1)))))
