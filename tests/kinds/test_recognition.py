import peft
import pytest
import tiny_language_models as tiny
import torch
import transformers
from torch import nn

from layerkeep.kinds import kind_of, stored_kind


@pytest.mark.parametrize(
    ("architecture", "options", "kind", "likelihood"),
    [
        ("LlamaForCausalLM", {}, "CausalLM", "causal-lm"),
        ("GPT2LMHeadModel", {}, "CausalLM", "causal-lm"),
        ("BartForCausalLM", {}, "CausalLM", "causal-lm"),
        ("Gemma3ForConditionalGeneration", {}, "VisionLanguage", "causal-lm"),
        ("T5ForConditionalGeneration", {}, "Seq2Seq", "masked-lm"),
        ("MarianMTModel", {}, "Seq2Seq", "masked-lm"),
        ("BertForMaskedLM", {}, "MaskedLM", "masked-lm"),
        ("BertForTokenClassification", {}, "Tagger", "masked-lm"),
        ("BartForSequenceClassification", {}, "Classifier", None),
        ("ViTForImageClassification", {"problem_type": "regression"}, "Classifier", "gaussian"),
    ],
)
def test_a_model_and_its_stored_configuration_have_one_kind(architecture, options, kind, likelihood):
    make = getattr(transformers, architecture)
    with torch.device("meta"):
        model = make(make.config_class(architectures=[architecture], **options))
    for found in (kind_of(model), stored_kind(model.config), kind_of(nn.Sequential(model))):
        assert (type(found).__name__, found.likelihood) == (kind, likelihood)


def test_a_subclass_and_an_adapter_keep_the_kind():
    class Mine(transformers.LlamaForCausalLM):
        pass

    assert kind_of(peft.get_peft_model(Mine(tiny.llama().config), tiny.lora())).name == "language model"


def test_the_users_likelihood_decides():
    assert kind_of(nn.Linear(2, 2)).name == kind_of(tiny.llama(), "gaussian").name == "classifier"
    assert kind_of(nn.Linear(2, 2), "causal-lm").name == "language model"
    assert stored_kind(transformers.BertConfig(architectures=["BertModel"])) is None
