import pytest
import tiny_language_models as tiny
import torch
import transformers
from scripted_models import SIZE, TEMPLATE, byte_tokenizer, scripted, with_scripts

from layerkeep.assessing.abilities.answering import Respondent
from layerkeep.assessing.abilities.checks import checks_for, stored_checks
from layerkeep.assessing.abilities.examination import examined, examples_of
from layerkeep.assessing.abilities.questions import Answer, Question
from layerkeep.writing.vocabulary import Vocabulary


def respondent(model, tokenizer=None):
    return Respondent(model, Vocabulary(tokenizer or model.words, model, None))


def check(asked, start):
    return next(each for each in checks_for(asked.words) if each.prompt.startswith(start))


def _gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 24, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=SIZE, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("make", [lambda: tiny.llama(SIZE), _gpt2])
def test_answers_equal_a_plain_greedy_loop_also_when_taken_up_again_and_at_the_contexts_end(make):
    asked = respondent(make().eval(), byte_tokenizer())
    rows = [(7, 8, *range(20, 20 + length)) for length in (1, 5, 19)]
    questions = [Question("", "own", "", row, "agrees", None, 4) for row in rows]
    begun = asked.answers([(question, Answer()) for question in questions])
    for row, answer in zip(rows, asked.answers(list(zip(questions, begun, strict=True)), 2), strict=True):
        tokens = list(row)
        while len(tokens) < min(len(row) + 12, asked.words.context):
            tokens.append(int(asked.model(torch.tensor([tokens])).logits[0, -1].argmax()))
            if tokens[-1] == 0:
                break
        assert list(row + answer.tokens) == tokens


def test_a_long_preamble_is_no_loss_and_a_number_is_read_to_its_end(monkeypatch):
    with_scripts(monkeypatch)
    base = respondent(scripted(lambda _: "12, as everybody knows."))
    question = check(base, "How many months")
    for reply, is_right in (("What a fine question that is, my friend. It is 12.", True), ("120", False)):
        (pair,) = examined(base, respondent(scripted(lambda _, reply=reply: reply)), [question])
        assert pair.mark[2:] == (True, is_right)
    assert not pair.before.has_ended
    (example,) = examples_of(base, respondent(scripted(lambda _: "120")), [pair])
    assert (example.before, example.after, example.is_lost) == ("12, as everybody knows.", "120", True)


def test_thoughts_take_no_room_and_are_not_graded(monkeypatch):
    with_scripts(monkeypatch)
    for final, is_right in (("Oslo.", True), ("Bergen.", False)):
        asked = respondent(scripted(lambda _, final=final: f"<think>{'Oslo? ' * 20}</think>\n{final}"))
        question = check(asked, "What is the capital of Norway")
        (answer,) = asked.answers([(question, Answer())], is_whole=True)
        assert (answer.text, question.is_right(answer)) == (final, is_right)


def test_a_template_that_opens_a_thought_has_it_closed():
    words = byte_tokenizer(TEMPLATE.replace("<assistant>", "<assistant><think>\n"))
    asked = respondent(scripted(str, words))
    assert words.decode(checks_for(asked.words)[0].tokens).rstrip().endswith("</think>")


def test_a_model_without_a_template_answers_up_to_the_next_question(monkeypatch):
    with_scripts(monkeypatch)
    asked = respondent(scripted(lambda _: " Bergen.\n\nQ: Is it Oslo?", byte_tokenizer(None)))
    question = check(asked, "What is the capital of Norway")
    (answer,) = asked.answers([(question, Answer())])
    assert (answer.text, answer.has_ended, question.is_right(answer)) == ("Bergen.", True, False)


def test_checks_that_a_model_cannot_read_are_left_out():
    assert len(checks_for(respondent(scripted(str)).words)) == sum(
        len(table["checks"]) for table in stored_checks().values()
    )
    assert not checks_for(respondent(tiny.llama(), tiny.tokenizer(chat=True)).words)
    assert not checks_for(respondent(_gpt2(), byte_tokenizer(None)).words)
