"""The kinds that score positions other than the next token's, against a plain comparison of the logits."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import layerkeep as lk
from layerkeep.models.checkpoints import kind_of_tuning

TOKENS, MASK = torch.tensor([[3, 4, 5], [6, 7, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 12}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))


def tagger():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=12, **sizes))


@pytest.mark.parametrize(
    ("make", "labels"), [(t5, {"labels": torch.tensor([[8, -100, -100], [9, 10, 11]])}), (tagger, {})]
)
def test_the_positions_that_count_are_the_labels_or_else_the_real_tokens(make, labels):
    base, batch = make().eval(), {"input_ids": TOKENS, "attention_mask": MASK, **labels}
    tuned = copy.deepcopy(base)
    for value in tuned.parameters():
        value.data += 0.05 * torch.randn_like(value)
    counts = labels["labels"] >= 0 if labels else MASK.bool()
    old, new = (model(**batch).logits[counts] for model in (base, tuned))
    expected = F.kl_div(new.log_softmax(1), old.softmax(1), reduction="batchmean").item()
    assert lk.audit(base, tuned, [batch]).drift == pytest.approx(expected, rel=1e-2)


def test_the_commands_do_not_load_a_tagger_as_another_kind(tmp_path):
    tagger().save_pretrained(tmp_path)
    assert kind_of_tuning(str(tmp_path), str(tmp_path)).name == "tagger"
