import json
import shutil

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from layerkeep import LayerkeepError
from layerkeep.apps.classifier.network.starting import open_classifier

CLASSES = ["pear", "apple", "crème"]


def edited(original, folder, file="config.json", **changes):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "length"), [("bert", 16), ("Roberta", 129), ("DistilBert", 512), ("XLNet", 512)]
)
def test_a_backbone_starts_without_classes_at_a_length_that_it_takes(source, name, length):
    before = torch.get_rng_state()
    model = open_classifier(source(name), "text")
    assert torch.equal(torch.get_rng_state(), before)
    assert (model.classes, model.head_weight.shape, model.encoder.max_length) == ([], (0, 16), length)


@pytest.mark.parametrize("name", ["Bert", "Roberta", "DistilBert", "GPT2"])
def test_a_text_classifier_keeps_its_logits(source, samples, name):
    model = open_classifier(source(name), "text", keep_classes=True, max_length=12)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(source(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source(name))
    options = {"truncation": True, "max_length": 12, "return_tensors": "pt"}
    expected = torch.cat([stock(**tokenizer(text, **options)).logits for text in samples["text"]])
    assert model.classes == CLASSES
    torch.testing.assert_close(model(model.encoder(samples["text"])), expected)


@pytest.mark.parametrize("name", ["ViT", "Dinov2", "Beit", "ResNet"])
def test_a_transformers_image_classifier_keeps_its_logits(source, samples, name):
    model = open_classifier(source(name), "image", keep_classes=True)
    inputs = model.encoder(samples["image"])
    logits = model(inputs)
    stock = transformers.AutoModelForImageClassification.from_pretrained(source(name))
    assert model.classes == CLASSES
    torch.testing.assert_close(logits, stock(inputs).logits)
    logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["TimmResNet", "TimmViT"])
def test_a_timm_classifier_keeps_its_logits(source, samples, name):
    model = open_classifier(source(name), "image", keep_classes=True)
    stock = timm.create_model(f"local-dir:{source(name)}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    expected = stock(torch.stack([prepare(Image.fromarray(image)) for image in samples["image"]]))
    assert model.classes == CLASSES
    torch.testing.assert_close(model(model.encoder(samples["image"])), expected)


def test_a_torchvision_resnet_opens_from_its_weights(samples, tmp_path):
    stock, file = torchvision.models.resnet18(num_classes=3).eval(), tmp_path / "mine.safetensors"
    save_file({f"module.{name}": tensor for name, tensor in stock.state_dict().items()}, file)
    options = {"keep_classes": True, "weights": file, "classes": CLASSES, "image_size": 32}
    model = open_classifier("resnet18.tv_in1k", "image", **options)
    inputs = model.encoder(samples["image"])
    torch.testing.assert_close(model(inputs), stock(inputs))


def test_fine_tuned_weights_open_in_the_model_that_they_started_from(source, samples):
    options = {"keep_classes": True, "weights": f"{source('Bert')}/model.safetensors", "classes": CLASSES}
    model = open_classifier(source("bert"), "text", **options)
    expected = open_classifier(source("Bert"), "text", keep_classes=True)
    inputs = model.encoder(samples["text"])
    torch.testing.assert_close(model(inputs), expected(inputs))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("TimmViT", {"label_names": None}, "does not name its 3 classes"),
        ("TimmViT", {"label_names": ["a", "b"]}, "2 names for the model's 3 outputs"),
        ("TimmViT", {"label_names": {"0": "a", "2": "b", "3": "c"}}, "no name for class 2"),
        ("ViT", {"id2label": {place: f"LABEL_{place}" for place in range(3)}}, "placeholders"),
        ("ViT", {"id2label": {0: "a", 1: "b", 2: "a "}}, "names 2 classes 'a'"),
    ],
)
def test_unusable_names_are_refused_until_a_list_replaces_them(source, tmp_path, name, changes, message):
    folder = edited(source(name), tmp_path, **changes)
    with pytest.raises(LayerkeepError, match=f"{message}.*--classes FILE"):
        open_classifier(folder, "image", keep_classes=True)
    assert open_classifier(folder, "image", keep_classes=True, classes="xyz").classes == ["x", "y", "z"]


def test_names_are_spelled_as_the_readers_spell_labels(source, tmp_path):
    folder = edited(source("ViT"), tmp_path, id2label={0: "cafe\u0301", 1: "a\xa0 b", 2: "\ufeffc"})
    assert open_classifier(folder, "image", keep_classes=True).classes == ["caf\xe9", "a b", "c"]


def test_names_follow_their_numbers_and_not_the_files_order(source, tmp_path):
    folder = edited(source("ViT"), tmp_path, id2label={2: "c", 0: "a", 1: "b"})
    assert open_classifier(folder, "image", keep_classes=True).classes == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "kind", "options", "message"),
    [
        ("vit", "image", {}, "is a ViTModel, so it has no classes"),
        ("ViT", "text", {}, "ForSequenceClassification"),
        ("TimmDistilled", "image", {}, "not those of one final linear layer"),
        ("TimmXcit", "image", {"image_size": 48}, "Leave out --image-size"),
        ("XLNet", "text", {}, "not those of one final linear layer"),
        ("ViT", "image", {"classes": ["a", "b"]}, "2 names for the model's 3 outputs"),
        ("ViT", "image", {"classes": CLASSES, "keep_classes": False}, "--classes names"),
        ("ViT", "image", {"max_length": 8}, "--max-length is for text"),
        ("ViT", "image", {"image_size": 0}, "--image-size is 0"),
        ("Bert", "text", {"image_size": 8}, "--image-size is for images"),
        ("Bert", "text", {"max_length": 17}, "Lower --max-length"),
        ("Bert", "text", {"max_length": 2}, "Raise --max-length"),
    ],
)
def test_what_cannot_be_kept_is_refused(source, name, kind, options, message):
    with pytest.raises(LayerkeepError, match=message):
        open_classifier(source(name), kind, **{"keep_classes": True} | options)


def test_a_multi_label_model_is_refused(source, tmp_path):
    folder = edited(source("Bert"), tmp_path, problem_type="multi_label_classification")
    with pytest.raises(LayerkeepError, match="each sample one class"):
        open_classifier(folder, "text", keep_classes=True)


def test_a_processor_is_followed_or_refused(source, tmp_path):
    plain = edited(source("ViT"), tmp_path, "preprocessor_config.json", do_normalize=False)
    assert open_classifier(plain, "image", keep_classes=True).encoder.std == (1, 1, 1)
    unscaled = edited(source("ViT"), tmp_path, "preprocessor_config.json", do_rescale=False)
    with pytest.raises(LayerkeepError, match="image processor"):
        open_classifier(unscaled, "image", keep_classes=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop("classifier.weight"), "lacks 1 .* classifier.weight"),
        (lambda weights: weights["classifier.bias"].fill_(torch.nan), "NaN"),
    ],
)
def test_a_missing_or_diverged_head_is_refused(source, tmp_path, damage, message):
    folder = edited(source("Bert"), tmp_path)
    weights = load_file(f"{source('Bert')}/model.safetensors")
    damage(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(LayerkeepError, match=message):
        open_classifier(folder, "text", keep_classes=True)


def test_a_folder_without_its_tokenizer_is_refused(source, tmp_path):
    shutil.copytree(source("Bert"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(LayerkeepError, match="holds no tokenizer"):
        open_classifier(str(tmp_path), "text", keep_classes=True)


@pytest.mark.parametrize(
    ("architecture", "options", "size", "blocks"),
    [
        ("resnet10t.c3_in1k", {}, 176, [256, 512]),
        ("resnet10t.c3_in1k", {"image_size": 64}, 64, [256, 512]),
        ("resnet10t.c3_in1k", {"keep_classes": True, "classes": CLASSES}, 176, [512]),
        ("test_vit", {}, 160, [64]),
    ],
)
def test_a_backbone_keeps_its_size_and_a_staged_one_gives_two_stages(
    tmp_path, architecture, options, size, blocks
):
    weights = tmp_path / "weights.safetensors"
    save_file(timm.create_model(architecture, num_classes=3).state_dict(), weights)
    model = open_classifier(architecture, "image", weights=weights, **options)
    assert (model.encoder.size, model.blocks) == (size, blocks)
