import peft
import pytest
import torch
import transformers
from accelerate.utils import send_to_device
from tiny_language_models import llama, with_lora

from layerkeep.calling.packing import attention_span, packed, unpadded
from layerkeep.writing.decoding import decode

ROWS = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 9], [1, 2, 3, 4, 5, 6], [1, 2, 7, 7, 7, 8, 9, 3], [1, 2, 3]]
PASSAGES = [(row, [-100, -100, *row[2:]]) for row in [*ROWS, [8, 2, 3, 4]]]
MODELS = {
    "llama": llama,
    "eager": lambda: llama(attn_implementation="eager"),
    "lora": lambda: with_lora(llama(), init_lora_weights=False),
    "learned positions": lambda: llama(family="OPT", ffn_dim=16),
    "wide window": lambda: llama(family="Mistral", sliding_window=8),
    "capped logits": lambda: llama(family="Gemma2", sliding_window=9),
}
UNPACKED = {
    "recurrent": lambda: llama(family="Mamba", state_size=2),
    "convolution": lambda: llama(family="Lfm2", layer_types=["conv", "full_attention"]),
    "learned prompt": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


@pytest.mark.parametrize("most_tokens", [1, 12, 100])
@pytest.mark.parametrize("name", MODELS)
def test_a_packed_row_gives_the_logits_and_gradients_of_each_passage_alone(name, most_tokens):
    model = MODELS[name]().eval()
    assert attention_span(model) >= 8
    alone = torch.cat([model(input_ids=torch.tensor([row])).logits[0, 1:-1] for row, _ in PASSAGES])
    together = torch.cat([row.logits(model) for _, row in packed(PASSAGES, most_tokens)])
    trained = [value for value in model.parameters() if value.requires_grad]
    expected, found = ((each, torch.autograd.grad(each.sin().mean(), trained)) for each in (alone, together))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_a_shared_opening_is_run_once():
    model, lengths = llama(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    ((_, row),) = packed(PASSAGES)
    row.logits(model)
    assert lengths == [5 + 5 + 3]


def test_the_scored_places_do_not_follow_the_inputs_to_the_first_device():
    model, ((_, row),) = llama(), packed(PASSAGES)
    expected = row.logits(model)

    def as_device_map(_, arguments, options):
        return arguments, options | {"logits_to_keep": send_to_device(options["logits_to_keep"], "meta")}

    model.register_forward_pre_hook(as_device_map, with_kwargs=True)
    assert torch.equal(row.logits(model), expected)


@pytest.mark.parametrize("name", UNPACKED)
def test_a_model_with_other_ways_between_tokens_is_not_packed(name):
    assert attention_span(UNPACKED[name]()) == 0


@pytest.mark.parametrize(("mask", "span", "count"), [([1, 1, 0], 2, 1), ([1, 1, 1], 2, 0), ([0, 1, 1], 9, 0)])
def test_a_passage_is_packed_only_within_the_window_and_from_its_first_position(mask, span, count):
    tokens = torch.tensor([[4, 5, 6]])
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.tensor([mask])}
    assert unpadded([batch], span) == [([4, 5], [4, 5])] * count


def stopping_late():
    """As Transformers does on Apple's GPUs."""
    model = UNPACKED["convolution"]()
    generate = model.generate
    model.generate = lambda stopping_criteria, **options: generate(**options)
    return model


def adapter_with_a_configuration():
    model = with_lora(UNPACKED["convolution"](), task_type="CAUSAL_LM")
    model.generation_config = transformers.GenerationConfig(repetition_penalty=5.0)
    return model


GENERATING = {"late": stopping_late, "configured": adapter_with_a_configuration}


@pytest.mark.parametrize("name", [*MODELS, "recurrent", "convolution", *GENERATING])
def test_rows_that_end_at_unlike_steps_are_decoded_as_if_alone(name):
    model, written = (MODELS | UNPACKED | GENERATING)[name]().eval(), [list(row) for row in ROWS]
    configuration = model.generation_config

    def choose(running, logits):
        assert running
        for at, own in zip(running, logits, strict=True):
            expected = model(input_ids=torch.tensor([written[at]])).logits[0, -1]
            torch.testing.assert_close(own, expected, atol=2e-4, rtol=1e-3)
            written[at].append(int(own.argmax()))
        return [written[at][-1] if len(written[at]) < 10 else None for at in running]

    decode(model, ROWS, choose, padding=0, most_steps=20)
    assert list(map(len, written)) == [10] * len(ROWS) and model.generation_config is configuration
