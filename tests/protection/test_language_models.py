"""Hugging Face models with random weights, against one unpadded sample at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from keeper_cases import both_forms
from keeper_oracles import gradients, shift_, stored, trainable

import layerkeep as lk

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

LENGTHS = (6, 3, 5, 2, 6)


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=13,
        n_positions=6,
        n_embd=8,
        n_layer=1,
        n_head=2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config).double()


def bert(kind="BertForMaskedLM"):
    config = transformers.BertConfig(
        vocab_size=13,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=12,
        max_position_embeddings=6,
        initializer_range=0.3,
    )
    return getattr(transformers, kind)(config).double()


def with_lora(model):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    shift_(adapted, 0.3)
    return adapted


MODELS = {
    "gpt2": gpt2,
    "lora": lambda: with_lora(gpt2()),
    "bert": bert,
    "classifier": lambda: bert("BertForSequenceClassification"),
}


def padded(name, side="right"):
    mask = torch.arange(6) < torch.tensor(LENGTHS).unsqueeze(1)
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(1, 13, mask.shape) * mask
    labels = tokens.masked_fill(~mask, -100)
    if name == "bert":
        labels[:, ::2], labels[1] = -100, -100
    elif name == "classifier":
        labels = torch.randint(2, (len(LENGTHS),))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def scored(model, name, batch):
    """Each sample's scored logits and labels. Padding is cut off, except where the head reads it."""
    model.eval()
    for tokens, mask, labels in zip(*batch.values(), strict=True):
        if name == "classifier":
            yield model(input_ids=tokens[None], attention_mask=mask[None]).logits, labels[None]
            continue
        places = mask.nonzero().T
        logits, labels = model(input_ids=tokens[places], position_ids=places).logits[0], labels[places[0]]
        yield (logits[labels >= 0], labels[labels >= 0]) if name == "bert" else (logits[:-1], labels[1:])


def looped_empirical_fisher(model, name, batch):
    samples = list(scored(model, name, batch))
    found = [gradients(model, F.cross_entropy(*sample, reduction="sum")) for sample in samples]
    units = sum(len(labels) for _, labels in samples)
    return {key: sum(each[key].square() for each in found) / units for key in found[0]}


def one_by_one(batch):
    return [{key: value[[row]] for key, value in batch.items()} for row in range(len(LENGTHS))]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_empirical_fisher_equals_the_loop(name, side):
    model, batch = MODELS[name](), padded(name, side)
    keeper = lk.Keeper(model, importance="empirical-fisher")
    keeper.consolidate([batch])
    torch.testing.assert_close(
        stored(keeper), looped_empirical_fisher(model, name, batch), rtol=1e-5, atol=1e-7
    )


@both_forms
@pytest.mark.parametrize("name", MODELS)
def test_a_batch_equals_its_single_samples_and_needs_no_pass_for_each(importance, name):
    model, batch, sizes = MODELS[name](), padded(name, "left"), []
    singly, keeper = lk.Keeper(model, importance=importance), lk.Keeper(model, importance=importance)
    singly.consolidate(one_by_one(batch))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    keeper.consolidate([batch])
    shift_(model, 0.1, seed=1)
    assert keeper.penalty().item() == pytest.approx(singly.penalty().item(), rel=1e-4)
    # Calibration draws a few small subsets; a pass for each sample would add one for each.
    assert sizes.count(1) < len(LENGTHS)


@pytest.mark.parametrize("name", MODELS)
def test_every_linear_layer_but_a_tied_head_gets_a_block(name):
    model = MODELS[name]()
    keeper = lk.Keeper(model)
    keeper.consolidate([padded(name)])
    linear = {
        f"{path}.weight"
        for path, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and f"{path}.weight" in trainable(model)
    }
    assert keeper.structure.keys() == trainable(model).keys()
    blocks = {key for key, form in keeper.structure.items() if form == "kronecker" and key.endswith("weight")}
    assert blocks == linear


@both_forms
def test_padding_and_missing_labels_change_nothing_for_a_causal_model(importance):
    model, batch = gpt2(), padded("gpt2")
    unpadded = [
        {"input_ids": row[None, :size]} for row, size in zip(batch["input_ids"], LENGTHS, strict=True)
    ]
    keepers = [lk.Keeper(model, importance=importance) for _ in range(2)]
    for keeper, data in zip(keepers, ([batch], unpadded), strict=True):
        keeper.consolidate(data)
    shift_(model, 0.1)
    assert keepers[0].penalty().item() == pytest.approx(keepers[1].penalty().item(), rel=1e-4)
    assert keepers[0].forecast().total == pytest.approx(keepers[1].forecast().total, rel=1e-3)


def test_a_diagonal_state_of_lora_is_as_small_as_the_adapter():
    model = MODELS["lora"]()
    keeper = lk.Keeper(model, importance="fisher")
    keeper.consolidate([padded("lora")])
    tensors = {key: value for key, value in keeper.state_dict().items() if value.is_floating_point()}
    assert all("lora_" in key for key in tensors)
    anchors = sum(value.numel() for value in stored(keeper, "anchor").values())
    assert anchors == sum(value.numel() for value in trainable(model).values())


@both_forms
def test_lora_added_later_is_protected_or_named_and_its_state_loads(importance):
    model, batch = gpt2(), padded("gpt2")
    keeper = lk.Keeper(model, importance=importance)
    keeper.consolidate([batch])
    shift_(model, 0.1)
    before = keeper.penalty()
    adapted = with_lora(model)
    if importance == "kronecker":
        assert keeper.penalty() > before
    else:
        with pytest.raises(lk.LayerkeepError, match=r"lora_A.*added to protected layers"):
            keeper.penalty()
    keeper.consolidate([batch])
    shift_(adapted, 0.1)
    loaded = lk.Keeper(copy.deepcopy(model))
    loaded.load_state_dict(keeper.state_dict())
    assert loaded.penalty().item() == pytest.approx(keeper.penalty().item())
    assert all(gradient.any() for gradient in gradients(model, keeper.penalty()).values())
