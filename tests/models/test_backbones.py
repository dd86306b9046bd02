import copy
import shutil

import numpy as np
import pytest
import timm
import tiny_backbones
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from layerkeep import LayerkeepError
from layerkeep.apps.research.methods.adapters import AdaptedBackbone
from layerkeep.models.backbones import open_backbone, reset_final_norm

PHOTO = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {
        name: getattr(tiny_backbones, f"save_{name}")(tmp_path_factory.mktemp(name))
        for name in ("vit", "dinov2", "timm_vit", "bert")
    }


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_a_transformers_model_gets_its_own_preprocessing(saved, name):
    processor = transformers.AutoImageProcessor.from_pretrained(saved[name])
    expected = processor(Image.fromarray(PHOTO), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(
        open_backbone(saved[name], "image").encoder([PHOTO]), expected, atol=0.04, rtol=0
    )


def test_a_timm_model_gets_its_own_preprocessing_and_features(saved):
    model = timm.create_model(f"local-dir:{saved['timm_vit']}", pretrained=True).eval()
    inputs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.fromarray(PHOTO))
    backbone = open_backbone(saved["timm_vit"], "image")
    expected = model.forward_head(model.forward_features(inputs[None]), pre_logits=True)
    torch.testing.assert_close(backbone.network(backbone.encoder([PHOTO])), expected)


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_another_input_size_gives_what_the_stock_model_interpolates(saved, name):
    backbone = open_backbone(saved[name], "image", image_size=20)
    inputs = backbone.encoder([PHOTO])
    options = {"interpolate_pos_encoding": True} if name == "vit" else {}
    expected = transformers.AutoModel.from_pretrained(saved[name])(inputs, **options).last_hidden_state[:, 0]
    assert inputs.shape == (1, 3, 20, 20)
    torch.testing.assert_close(backbone.network(inputs), expected)


def test_a_timm_vit_takes_another_input_size(saved):
    backbone = open_backbone(saved["timm_vit"], "image", image_size=48)
    assert backbone.network.pos_embed.shape == (1, 1 + 3 * 3, 16)
    assert backbone.network(backbone.encoder([PHOTO])).shape == (1, backbone.features)


def test_a_texts_features_do_not_depend_on_the_padding(saved):
    backbone = open_backbone(saved["bert"], "text", max_length=8)
    texts = ["w1 w2", "w3 " * 20]
    stock = transformers.AutoModel.from_pretrained(saved["bert"])
    for text, features in zip(texts, backbone.network(backbone.encoder(texts)), strict=True):
        tokens = backbone.encoder.tokenizer(text, truncation=True, max_length=8, return_tensors="pt")
        torch.testing.assert_close(features, stock(**tokens).last_hidden_state[0].mean(0))


def test_a_moco_checkpoint_gives_its_base_encoder(saved, tmp_path):
    shapes = open_backbone(saved["timm_vit"], "image").network.state_dict()
    stored = {
        f"module.{encoder}.{name}": torch.randn_like(tensor)
        for encoder in ("momentum_encoder", "base_encoder")
        for name, tensor in (shapes | {"head.0.weight": torch.zeros(4, 16)}).items()
    }
    save_file(stored, tmp_path / "moco.safetensors")
    loaded = open_backbone(saved["timm_vit"], "image", weights=tmp_path / "moco.safetensors").network
    for name, tensor in loaded.state_dict().items():
        assert torch.equal(tensor, stored[f"module.base_encoder.{name}"])


@pytest.mark.parametrize("name", ["vit", "dinov2", "bert"])
def test_a_transformers_checkpoint_loads_under_a_prefix_and_is_never_left_random(saved, tmp_path, name):
    kind, folder = "text" if name == "bert" else "image", shutil.copytree(saved[name], tmp_path / "wrapped")
    stored = load_file(folder / "model.safetensors")
    save_file({f"_orig_mod.{key}": value for key, value in stored.items()}, folder / "model.safetensors")
    with pytest.raises(LayerkeepError, match=r"lacks \d+ of the model's weights"):
        open_backbone(str(folder), kind, max_length=8)
    loaded = open_backbone(str(folder), kind, weights=folder / "model.safetensors", max_length=8)
    expected = open_backbone(saved[name], kind, max_length=8)
    torch.testing.assert_close(loaded.network.state_dict(), expected.network.state_dict())


@pytest.mark.parametrize("family", ["Beit", "ViTMAE"])
def test_other_vision_transformers_give_steady_features(tmp_path, family):
    config = getattr(transformers, f"{family}Config")(**tiny_backbones.SMALL, image_size=8, patch_size=4)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    backbone = open_backbone(str(tmp_path), "image")
    inputs = backbone.encoder([PHOTO])
    torch.testing.assert_close(backbone.network(inputs), backbone.network(inputs))


def test_a_timm_folder_of_pickles_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved["timm_vit"], tmp_path / "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LayerkeepError, match="opens no pickle"):
        open_backbone(str(folder), "image")


def test_blocks_that_normalise_after_their_mlp_get_no_adapters():
    with pytest.raises(LayerkeepError, match="normalise before"):
        AdaptedBackbone(timm.models.vision_transformer.ResPostBlock(8, 2), sets=1, rank=2)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "Cannot read the weights"),
        (lambda path: torch.save({}, path), "convert it once"),
        (lambda path: save_file({"other": torch.zeros(1)}, path), "needs cls_token .* lacks it"),
        (lambda path: save_file({"cls_token": torch.zeros(1)}, path), r"has the shape \(1,\)"),
    ],
)
def test_weights_that_do_not_fit_are_refused(saved, tmp_path, write, message):
    write(tmp_path / "weights")
    with pytest.raises(LayerkeepError, match=message):
        open_backbone(saved["timm_vit"], "image", weights=tmp_path / "weights")


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("timm_vit", "text", "takes images"),
        ("vit", "text", "it takes pixel_values"),
        ("bert", "image", "it takes input_ids"),
        ("bert", "text", "at most 16 tokens"),
        ("./nowhere", "image", "There is no folder"),
        ("dinov2-small", "image", "needs its full name"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(saved, name, kind, message):
    with pytest.raises(LayerkeepError, match=message):
        open_backbone(saved.get(name, name), kind)


def test_only_the_final_norm_is_reset(saved):
    network = open_backbone(saved["vit"], "image").network
    for parameter in network.parameters():
        torch.nn.init.constant_(parameter, 2)
    reset_final_norm(network)
    changed = [name for name, parameter in network.named_parameters() if (parameter != 2).any()]
    assert changed == ["model.layernorm.weight", "model.layernorm.bias"]


@pytest.mark.parametrize("name", ["vit", "dinov2", "timm_vit"])
def test_a_new_adapter_changes_nothing(saved, name):
    backbone = open_backbone(saved[name], "image")
    inputs = backbone.encoder([PHOTO])
    expected = backbone.network(inputs)
    assert torch.equal(AdaptedBackbone(backbone.network, sets=1, rank=2).eval()(inputs), expected)


def test_an_adapter_reads_the_residual_after_attention_beside_the_mlp(saved):
    network = open_backbone(saved["timm_vit"], "image").network
    stock = copy.deepcopy(network.blocks[1])
    adapted = AdaptedBackbone(network, sets=2, rank=2).eval()
    adapted.active, adapter = 1, adapted.sets[1][1]
    torch.nn.init.normal_(adapter.up.weight)
    tokens = torch.randn(2, 5, 16)
    residual = tokens + stock.attn(stock.norm1(tokens))
    expected = stock(tokens) + 0.1 * adapter.up(adapter.down(residual).relu())
    torch.testing.assert_close(network.blocks[1](tokens), expected)
