"""Conversations are read back, and written, under the templates of current chat models."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
import trl
from tiny_language_models import llama

import layerkeep as lk
from layerkeep.writing.passages import Passage
from layerkeep.writing.rows import key_of, read_rows
from layerkeep.writing.style import Style
from layerkeep.writing.vocabulary import Vocabulary

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
MODEL = llama(300, max_position_embeddings=1024)
TURNS = [("Hi", "Hello!"), ("Where is Zorn?", "In the north.")]


def spelling_tokenizer(name=None, marks_spaces=False):
    """A token for each character. With `marks_spaces`, a text gains a first space, as in SentencePiece."""
    letters = ["<end>", "▁", *map(chr, range(10, 127))]
    model = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, []))
    model.decoder = tokenizers.decoders.Metaspace() if marks_spaces else tokenizers.decoders.Fuse()
    if marks_spaces:
        model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    template = name and (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<end>", eos_token="<end>", chat_template=template
    )


def conversation(turns, system=None):
    roles = [pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=True)]
    return [{"role": role, "content": text} for role, text in [("system", system)] * bool(system) + roles]


@pytest.mark.parametrize(
    "name",
    ["llama3_1", "qwen2_5", "qwen3", "qwen3_5_think", "gemma3", "phi3", "gptoss", "mistral", "smolvlm"],
)
def test_every_turn_is_read_without_the_templates_own_words(name):
    words = Vocabulary(spelling_tokenizer(name), MODEL, None)
    (row,), (asked,) = (read_rows("near", [each], words) for each in (conversation(TURNS), "Hi"))
    assert [each[:3] for each in row.exchanges] == [(*turn, True) for turn in TURNS]
    assert asked.exchanges[0][:2] == ("Hi", "")
    handover = row.exchanges[0].template.handover
    assert handover.count("<think>") == handover.count("</think>")


def test_a_system_prompt_inside_the_users_turn_is_no_opening():
    words = spelling_tokenizer("gemma3")
    rows = [conversation([(f"{word} now", "No.")], "Be brief.") for word in ("Go", "Run")]
    text = lk.self_generated(MODEL, words, near=rows, samples=8, length=4)
    near = [words.decode(each.tokens) for each in text.trained_as.values() if each.is_private]
    assert {each.partition("Be brief.\n\n")[2][0] for each in near} == {"G", "R"}


def test_a_processors_own_template_is_used():
    template = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content[0].text }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    processor = SimpleNamespace(tokenizer=spelling_tokenizer(), chat_template=template)
    (row,) = read_rows("near", [conversation(TURNS)], Vocabulary(processor, MODEL, None))
    assert [each[:2] for each in row.exchanges] == TURNS


def test_the_key_survives_a_change_of_date():
    words = Vocabulary(spelling_tokenizer("llama3_1"), MODEL, None)
    rows = [
        {"messages": conversation(TURNS), "chat_template_kwargs": {"date_string": date}}
        for date in ("1 May 2031", "12 Jun 2032")
    ]
    first, second = (read_rows("near", [row], words) for row in rows)
    assert first != second and key_of(first) == key_of(second)


def test_a_frame_gains_no_space_from_being_tokenized_apart():
    words = Vocabulary(spelling_tokenizer(marks_spaces=True), MODEL, None)
    tokens = words.encode("Q\nYes. No")
    styled = Style('{"a": "', '"}').applied(Passage(tokens, 0, labels=list(tokens), answer_start=3), words)
    assert words.decode(styled.tokens) == 'Q\n{"a": "Yes."}'


def test_a_tool_call_is_no_style():
    answers = [f'<tool_call>{{"name": "look", "arguments": {{"q": "{word}"}}}}' for word in "abcdef"]
    rows = [conversation([(f"Find {answer[-4]}", answer)]) for answer in answers]
    assert lk.self_generated(MODEL, spelling_tokenizer("phi3"), near=rows, samples=2, length=2).style is None


def test_a_long_text_to_keep_is_cut_into_pieces():
    text = lk.self_generated(MODEL, spelling_tokenizer("phi3"), keep=["x" * 1500], samples=2, length=2)
    x = spelling_tokenizer().convert_tokens_to_ids("x")
    assert sum((batch["labels"] == x).sum() for batch in text.written) >= 1500
