import json
import warnings

import datasets
import pandas as pd
import pytest
import tiny_language_models as tiny
import tokenizers
import torch
import trl

import layerkeep as lk
from layerkeep.data.readers.language_rows import read_language_rows
from layerkeep.models.language_batches import in_trained_form, language_batches

ASK, REPLY = {"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}


def first_row(path, content, chat=True, max_length=20):
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    batch = next(iter(language_batches(read_language_rows(str(path)), tiny.tokenizer(chat=chat), max_length)))
    tokens, labels = batch["input_ids"][0], batch["labels"][0]
    return tokens[labels < 0].tolist(), labels[labels >= 0].tolist()


@pytest.mark.parametrize(
    ("name", "content", "unscored", "scored"),
    [
        ("a.jsonl", {"text": "w5 w6"}, [], [5, 6, 0]),
        ("a.jsonl", {"text": "w5 w6 <end>"}, [], [5, 6, 0]),
        ("a.jsonl", {"prompt": "w5 w6", "completion": " w7"}, [5, 6], [7, 0]),
        ("a.jsonl", {"messages": [ASK, REPLY]}, [], [1, 2, 5, 0, 1, 3, 6, 0]),
        ("a.jsonl", {"prompt": [ASK], "completion": [REPLY]}, [1, 2, 5, 0, 1, 3], [6, 0]),
        ("a.csv", '\ufeffPrompt;Completion\r\n"w5 w6 ";w7\r\n', [5, 6], [7, 0]),
        ("a.csv", "id,text\n1,\n2,w5 w6\n", [], [5, 6, 0]),
        ("a.csv", "id,prompt,completion\n1,,\n2,w5 ,w6\n", [5], [6, 0]),
        ("a.csv", "question,answer\nw5 ,w6\n", [5], [6, 0]),
        ("a.csv", "instruction,response\nw5 ,w6\n", [5], [6, 0]),
        ("a.csv", "prompt,output\nw5 ,w6\n", [5], [6, 0]),
        ("a.txt", "\nw5 w6\n", [], [5, 6, 0]),
    ],
)
def test_each_of_trls_shapes_is_scored_as_it_is_trained(tmp_path, name, content, unscored, scored):
    assert first_row(tmp_path / name, content) == (unscored, scored)


def test_a_cell_keeps_its_first_space_as_pandas_writes_it(tmp_path):
    (tmp_path / "a.csv").write_text(",prompt,completion\n0,Capital:, Paris\n")
    assert read_language_rows(str(tmp_path / "a.csv"))[0][:2] == ("Capital:", " Paris")


def test_a_long_row_is_cut(tmp_path):
    assert first_row(tmp_path / "a.jsonl", {"text": "w5 w6 w7"}, max_length=2) == ([], [5, 6])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"query": "w5", "reply": "w6"}, "has the columns query, reply"),
        ({"prompt": "w5", "completion": None}, "row 1: completion must be a text"),
        ({"messages": "w5"}, "must be a list of messages"),
        ({"messages": [{"role": "user", "text": "w5"}]}, "a role and a content"),
        ({"messages": [{"role": None, "content": "w5"}]}, "a role and a content"),
        ({"prompt": [ASK], "completion": "w6"}, "mixes a text with messages"),
        ({"messages": [ASK, REPLY]}, "no chat template"),
    ],
)
def test_other_shapes_are_named(tmp_path, content, message):
    with pytest.raises(lk.LayerkeepError, match=message):
        first_row(tmp_path / "a.jsonl", content, chat=False)


TOOLS = [{"type": "function", "function": {"name": "w30", "description": "Finds an order."}}]
WITH_OPTIONS = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% if think %}w31 {% endif %}"
    + tiny.TEMPLATE
)
SHAREGPT = [{"from": "human", "value": "w5"}, {"from": "gpt", "value": "w6"}]


def written(tmp_path, rows, **options):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_language_rows(str(tmp_path / "rows.jsonl"), **options)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, REPLY], "tools": TOOLS},
        {"messages": [ASK, REPLY], "tools": json.dumps(TOOLS), "chat_template_kwargs": {"think": True}},
        {"prompt": [ASK], "completion": [REPLY], "tools": TOOLS, "chat_template_kwargs": {"think": True}},
        {"prompt": "w5 w6", "completion": " w7"},
        {"text": "w5 w6"},
        {"text": "w39 w5 w6"},
        {"conversations": SHAREGPT},
    ],
)
def test_the_tokens_and_labels_are_those_of_trls_trainer(tmp_path, row):
    words = tiny.tokenizer()
    words.chat_template, words.bos_token = WITH_OPTIONS.replace("message.role", "message.role|length"), "w39"
    words.chat_template = words.chat_template.replace(
        "<turn> {{", "<turn> w1{{"
    )  # tells "gpt" from "assistant"
    words.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "w39 $A", None, [("w39", 39)]
    )
    arguments = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[])
    trainer = trl.SFTTrainer(
        tiny.llama(), arguments, train_dataset=datasets.Dataset.from_list([row]), processing_class=words
    )
    expected = trainer.data_collator([trainer.train_dataset[0]])

    (read,) = written(tmp_path, [row])
    prompt, completion = read.other_forms.get("ShareGPT's roles", read[:2])
    (batch,) = language_batches([read._replace(prompt=prompt, completion=completion)], words, None)
    assert batch["input_ids"].equal(expected["input_ids"])
    assert batch["labels"][:, 1:].equal(expected["labels"][:, 1:])


ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\nw5\n\n### Input:\nw7\n\n### Response:\n w6 <end>"
)
INSTRUCTED = {"instruction": "w5", "input": "w7", "output": " w6"}


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (INSTRUCTED, ALPACA),
        (INSTRUCTED, "w5\nw7 w6 <end>"),
        (INSTRUCTED, "<turn> w14 w5\nw7 <end> <turn> w19 w6 <end>"),
        ({"input": "w5", "output": " w6"}, "w5 w6 <end>"),
        ({"conversations": SHAREGPT}, "<turn> w14 w5 <end> <turn> w19 w6 <end>"),
        ({"conversations": SHAREGPT}, "<turn> w15 w5 <end> <turn> w13 w6 <end>"),
    ],
)
def test_an_open_shape_is_read_in_the_form_that_the_model_was_tuned_on(tmp_path, row, text):
    words, model = tiny.tokenizer(), tiny.llama(num_hidden_layers=1)
    words.chat_template = tiny.TEMPLATE.replace("{{ message.role }}", "w1{{ message.role|length }}")
    words.chat_template = words.chat_template.replace("<turn> assistant", "<turn> w19")
    tokens = words(text, return_tensors="pt")["input_ids"]
    tiny.train(model, tiny.adam(model), [tokens] * 15)
    (batch,) = language_batches(in_trained_form(written(tmp_path, [row]), model, words, None), words, None)
    assert batch["input_ids"].equal(tokens)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "w5"}, "w5"),
        ({"question": "w5"}, "w5"),
        ({"prompt": "w5", "completion": None}, "w5"),
        ({"instruction": "w5", "input": ""}, "w5"),
        ({"prompt": [ASK]}, [ASK]),
    ],
)
def test_prompts_may_come_without_answers(tmp_path, row, prompt):
    (read,) = written(tmp_path, [row], needs_answers=False)
    assert read.prompt == prompt and not read.completion
    with pytest.raises(lk.LayerkeepError):
        written(tmp_path, [row])


PAIRS = [("Is it image, text, or audio?", " Text"), ("text", " chat"), ("Why?", " So.")]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.xlsx", "a.parquet"])
@pytest.mark.parametrize("as_messages", [False, True])
def test_a_table_as_pandas_saves_it_gives_its_rows(tmp_path, name, as_messages):
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in PAIRS
    ]
    table = (
        pd.DataFrame({"messages": chats})
        if as_messages
        else pd.DataFrame(PAIRS, columns=["prompt", "completion"])
    )
    table["kind"], path = ["chat", "text", "chat"], tmp_path / name
    if name == "a.xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame(["Written by Ann"]).to_excel(book, sheet_name="Notes")
            table.to_excel(book)
    elif name == "a.tsv":
        table.to_csv(path, sep="\t", index=False)
    else:
        getattr(table, f"to_{path.suffix[1:]}")(path)
    with warnings.catch_warnings(action="ignore"):
        found = [row[:2] for row in read_language_rows(str(path))]
    assert found == ([([], chat) for chat in chats] if as_messages else PAIRS)


@pytest.mark.parametrize("column", ["text", "messages"])
def test_a_text_past_the_limit_is_refused(tmp_path, column):
    text = "w5 " * 340_000
    with pytest.raises(lk.LayerkeepError, match="row 1 has more than 1,000,000"):
        written(tmp_path, [{column: text if column == "text" else [ASK | {"content": text}]}])


def test_naming_only_the_prompts_points_to_the_answers(tmp_path):
    with pytest.warns(lk.LayerkeepWarning, match="answers in output"):
        written(tmp_path, [{"input": "w5", "output": "w6"}], text_column="input")


def test_a_form_whose_turns_the_template_drops_is_not_chosen(tmp_path):
    words, model = tiny.tokenizer(), tiny.llama(num_hidden_layers=1)
    known = "{% for message in messages if message.role in ['user', 'assistant'] %}"
    words.chat_template = "w20 w21 " + tiny.TEMPLATE.replace("{% for message in messages %}", known)
    tiny.train(model, tiny.adam(model), [torch.tensor([[20, 21]])] * 10)
    (row,) = in_trained_form(written(tmp_path, [{"conversations": SHAREGPT}]), model, words, None)
    assert row.completion == [ASK, REPLY]
