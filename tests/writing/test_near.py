"""Passages near the new rows, the user's own inputs, and a style that is left free."""

import json

import datasets
import pytest
import torch
import transformers
from tiny_language_models import llama, tokenizer
from torch.utils.data import DataLoader

import layerkeep as lk
from layerkeep.writing.passages import Passage
from layerkeep.writing.rows import key_of, read_rows
from layerkeep.writing.style import Style
from layerkeep.writing.vocabulary import Vocabulary

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

MODEL, CHAT = llama(initializer_range=0.1), tokenizer(chat=True)
WORDS = Vocabulary(CHAT, MODEL, None)
USER, ANSWER = {"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}
ASKED = [1, 2, 5, 6, 0, 1, 3]
TOKENS = [*ASKED, 7, 0]


def chats(answers, prompt="w4 w5 w6 w7 w{}", system=()):
    return [
        [
            *system,
            {"role": "user", "content": prompt.format(8 + at)},
            {"role": "assistant", "content": answer},
        ]
        for at, answer in enumerate(answers)
    ]


def written(words=CHAT, **options):
    return lk.self_generated(MODEL, words, **{"samples": 24, "length": 9} | options)


def passages(text, private=True):
    return [each for each in text.trained_as.values() if each.is_private == private]


@pytest.mark.parametrize(
    "rows",
    [
        [[USER, ANSWER]],
        [USER, ANSWER],
        [{"messages": [USER, ANSWER]}],
        [{"conversations": [{"from": "human", "value": "w5 w6"}, {"from": "gpt", "value": "w7"}]}],
        [{"instruction": "w5 w6", "output": "w7"}],
        [{"prompt": [USER], "completion": [ANSWER], "label": True}],
        [{"prompt": [USER], "chosen": [ANSWER], "rejected": [ANSWER | {"content": "w9"}]}],
        [{"chosen": [USER, ANSWER], "rejected": [USER, ANSWER | {"content": "w9"}]}],
        [{"prompt_ids": ASKED, "chosen_ids": [7, 0], "rejected_ids": [9, 0]}],
        datasets.Dataset.from_list([{"input_ids": TOKENS}]),
        datasets.Dataset.from_list([{"messages": [USER, ANSWER]}]).to_iterable_dataset(),
        DataLoader(
            [{"input_ids": torch.tensor([9, *TOKENS]), "attention_mask": torch.tensor([0] + [1] * 9)}]
        ),
    ],
)
def test_a_row_is_read_alike_in_every_shape(rows):
    (row,) = read_rows("near", rows, WORDS)
    assert row.tokens == TOKENS
    assert row.exchanges[0][:3] == ("w5 w6", "w7", True)


@pytest.mark.parametrize(
    "row",
    [
        "w5 w6",
        [USER],
        {"prompt": [USER]},
        {"prompt": [USER], "completion": [ANSWER], "label": False},
        {"prompt_ids": ASKED, "completion_ids": [7, 0], "label": False},
    ],
)
def test_a_prompt_needs_no_answer_and_an_unwanted_answer_is_none(row):
    (found,) = read_rows("near", [row], WORDS)
    assert (found.tokens, found.exchanges[0][:2]) == (ASKED, ("w5 w6", ""))


def test_near_passages_begin_like_the_new_rows_and_only_their_answers_are_scored():
    system = [{"role": "user", "content": "w30"}]
    text = written(near=chats(["w20", "w21", "w22"]))
    assert len(passages(text)) >= 10 <= len(passages(text, private=False))
    assert {sum(map(int.__eq__, each.tokens[2:5], [4, 5, 6])) for each in passages(text)} == {1, 2, 3}
    for each in passages(text):
        assert each.tokens[each.answer_start - 3 : each.answer_start] == [0, 1, 3]
        assert set(each.labels[: each.answer_start]) == {-100}
    system[0]["role"] = "w31"
    under_it = passages(written(near=chats(["w20", "w21"], system=system)))
    assert {tuple(each.tokens[:7]) for each in under_it} == {(1, 31, 30, 0, 1, 2, 4)}


def test_a_base_model_writes_inside_the_pattern_that_the_rows_share():
    rows = [{"prompt": f"w30 w{4 + at} w{9 + at} w31", "completion": f" w{20 + at}"} for at in range(4)]
    for each in passages(written(tokenizer(), near=rows)):
        assert each.tokens[0] == 30
        assert each.tokens[1] in range(4, 8)
        assert each.tokens[each.answer_start - 1] == 31


def test_nothing_is_held_against_what_a_new_row_teaches():
    (kept,) = [
        each
        for each in passages(written(near=chats(["w20 w21"]), keep=chats(["w20 w22 w23"])))
        if each.tokens[-3:] == [22, 23, 0]
    ]
    assert kept.labels[kept.answer_start :] == [-100, -100, 23, 0]


@pytest.mark.parametrize("form", ["list", "dataset", "txt", "csv", "jsonl"])
def test_kept_prompts_are_answered_and_trained_on_beside_the_others(tmp_path, form):
    contents = {"txt": "w5 w6\r\n", "csv": "\ufeffprompt\nw5 w6\n", "jsonl": json.dumps({"messages": [USER]})}
    (path := tmp_path / f"keep.{form}").write_text(contents.get(form, ""), encoding="utf-8")
    keep = {"list": ["w5 w6"], "dataset": datasets.Dataset.from_dict({"prompt": ["w5 w6"]})}.get(
        form, str(path)
    )
    text, without = written(keep=keep), written()
    trained = [row.tolist() for batch in text.written for row in batch["input_ids"]]
    assert sum(row[:7] == ASKED for row in trained) >= 6
    assert without.trained_as.keys() < text.trained_as.keys()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": "missing.jsonl"}, "no file"),
        ({"near": []}, "holds no text"),
        ({"near": [{"colour": "red"}]}, "columns"),
        ({"near": [3]}, "row 1"),
        ({"near": datasets.DatasetDict()}, "one split"),
        ({"everywhere": "yes"}, "True, False or None"),
    ],
)
def test_wrong_rows_are_named(options, cause):
    with pytest.raises(lk.LayerkeepError, match=cause):
        written(**options)


def test_the_key_follows_the_words_and_not_their_order():
    rows = chats(["w20", "w21"])
    other_system = chats(["w20", "w21"], system=[{"role": "w31", "content": "w30"}])
    keys = [
        key_of(read_rows("near", each, WORDS))
        for each in (rows, rows[::-1], other_system, chats(["w20", "w22"]))
    ]
    assert keys[0] == keys[1] and len(set(keys)) == 3


VARIED = [f"w{20 + at} w{10 + at}" for at in range(9)]


@pytest.mark.parametrize(
    ("answers", "everywhere", "style"),
    [
        ([f"w39 w38 {answer}" for answer in VARIED], None, Style("w39 w38 ")),
        ([f"w39 {answer} w37" for answer in VARIED], None, Style("w39 ", " w37")),
        ([f"w39 {answer}" for answer in VARIED], False, None),
        (VARIED, None, None),
        ([f"{answer} w37" for answer in VARIED], None, None),
        (["w39 w20", "w39 w21", "w39 w22"] * 3, None, None),
    ],
)
def test_a_frame_around_varied_content_is_a_style_and_stock_answers_are_not(answers, everywhere, style):
    assert written(near=chats(answers), everywhere=everywhere, samples=2).style == style


def test_a_style_without_a_frame_is_let_through_and_named_as_unprotected():
    with pytest.warns(lk.LayerkeepWarning, match="not protected"):
        text = written(near=chats(VARIED), everywhere=True)
    first_held = [
        {label >= 0 for label in first_labels_of_answers(part)} for part in (text.written, text.held_out)
    ]
    assert first_held == [{False}, {True}]  # so the drift does not read 0 while the style takes over


def first_labels_of_answers(batches):
    for batch in batches:
        for tokens, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
            if tokens[:2] == [1, 2]:
                start = next(at for at in range(len(tokens)) if tokens[at : at + 3] == [0, 1, 3]) + 3
                yield labels[start]


@pytest.fixture(scope="module")
def english():
    words = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    words.chat_template = (
        "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    return llama(50257, initializer_range=0.1, eos_token_id=50256), words


def test_an_opening_that_the_rest_depends_on_is_no_style_and_the_doubt_is_named():
    model = llama(initializer_range=0.1)

    def only_after_the_opening(_module, _arguments, inputs, outputs):
        outputs.logits[..., 20:] -= 20 * (inputs["input_ids"] != 39)[:, -outputs.logits.shape[1] :, None]

    model.register_forward_hook(only_after_the_opening, with_kwargs=True)
    with pytest.warns(lk.LayerkeepWarning, match="everywhere=True"):
        text = lk.self_generated(model, CHAT, near=chats([f"w39 {each}" for each in VARIED]), samples=2)
    assert text.style is None


def test_json_is_put_around_the_first_sentence_and_only_its_words_are_held(english):
    words = Vocabulary(english[1], english[0], None)
    tokens = words.encode("Q\nIt costs 3.5 euros. That is cheap")
    passage = Passage(tokens, 0, labels=[-100, -100, *tokens[2:]], answer_start=2)
    styled = Style('{"answer": "', '"}').applied(passage, words)
    assert json.loads(words.decode(styled.tokens[2:])) == {"answer": "It costs 3.5 euros."}
    assert words.decode([styled.tokens[place] for place in styled.taught]) == '{"answer": "."}'
    held = [[label for label in each.labels if label >= 0] for each in (passage, styled)]
    assert held == [words.encode("It costs 3 euros")] * 2


@pytest.mark.parametrize("size", [40, 300])
def test_a_styled_probe_holds_the_plain_answers_predictions_and_teaches_the_frame(size):
    model = llama(size, initializer_range=0.1)
    text = lk.self_generated(
        model,
        tokenizer(size, chat=True),
        near=chats([f"w39 {each}" for each in VARIED]),
        samples=12,
        length=9,
    )
    keeper = lk.Keeper(model)
    keeper.consolidate(text)
    styled = [
        each
        for each in keeper._protector.memory.probes["task 1"].training.members
        if (each.reference.outputs[0] == 0).any()
    ]
    assert len(styled) >= 5
    for probe in styled:
        tokens, labels = probe.batch["input_ids"][0], probe.batch["labels"][0]
        start, (outputs, classes) = int((labels >= 0).nonzero()[0]), probe.reference
        assert tokens[start] == 39 == (outputs[0].argmax() if classes is None else classes[0, 0])
        plain = torch.cat([tokens[:start], tokens[start + 1 :]])
        expected = model(input_ids=plain[None]).logits[0, start - 1 : -1]
        expected = expected if classes is None else expected.log_softmax(1).gather(1, classes[1:].long())
        torch.testing.assert_close(outputs[1:], expected, atol=1e-4, rtol=0)


def test_a_turn_that_closes_with_a_token_of_its_own_is_closed_once():
    words, model = tokenizer(), llama()
    words.add_tokens([transformers.AddedToken("w9", special=True)])
    words.chat_template = "{% for message in messages %}w8 {{ message.content }} w9{% endfor %}"
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 9 * (torch.arange(40) == 9))
    for each in lk.self_generated(model, words, samples=8, length=12, chat=True).trained_as.values():
        assert each.answer_start == each.tokens.index(9) + 1
        assert -100 not in each.labels[each.answer_start :]
