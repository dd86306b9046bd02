"""`audit`, `repair` and `merge`, on checkpoints as their libraries save them."""

import copy
import json
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import timm
import tiny_language_models as tiny
import torch
import transformers
from PIL import Image
from promises.commands import FIXTURES, write_images
from repair_cases import counted, lora_tuning
from safetensors.torch import save_model
from tiny_backbones import save_bert, save_timm_vit

from layerkeep.data.examples import Examples

QUICK = ("--samples", 20, "--device", "cpu")


@pytest.fixture
def language(layerkeep):
    base, tuned = lora_tuning()
    base.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    tuned.save_pretrained("adapter")
    rows = (" ".join(f"w{token}" for token in row) for row in torch.cat(tiny.counting(2)).tolist())
    Path("new.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    return base, tuned


def printed(layerkeep, *arguments):
    finished = layerkeep(*arguments, "--json")
    assert finished.status == 0, finished.err
    return json.loads(finished.out)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def nudged(model):
    tuned = copy.deepcopy(model)
    for value in tuned.parameters():
        value.data += 0.01 * torch.randn_like(value)
    return tuned


def test_an_audit_fails_above_its_limit_and_writes_one_page(layerkeep, language):
    Path("adapter").rename("<b>")
    found = printed(layerkeep, "audit", "base", "<b>", *QUICK, "--max-drift", 100)
    assert found["passed"] and sum(found["layers"].values()) == pytest.approx(found["drift"])
    before = files()
    finished = layerkeep("audit", "base", "<b>", *QUICK, "--max-drift", 0.001, "--html", "audit.html")
    assert finished.status == 1 and "above the limit" in finished.err and "model.layers.1" in finished.out
    assert files().keys() - before.keys() == {Path("audit.html")}
    page = Path("audit.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;" in page and "data:image/png" in page and "changed most" in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0] and "report/" not in page


def test_a_repaired_adapter_opens_in_peft_and_has_the_drift_that_was_printed(layerkeep, language):
    before = files()
    Path("old.txt").write_text("w20 w31 w8 w9 w25\n" * 5)
    options = ("--new", "new.jsonl", "--old", "old.txt", "--out", "out", "--steps", 3)
    result = printed(layerkeep, "repair", "base", "adapter", *options, *QUICK)
    assert before.items() <= files().items()
    opened = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "out")
    assert opened.peft_config["default"].r == 2
    tokens = transformers.AutoTokenizer.from_pretrained("out")(
        ["w20 w31 w8 w9 w25 <end>"], return_tensors="pt"
    )
    assert tiny.true_drift(language[0], opened, [tokens]) == pytest.approx(result["drift"], rel=1e-3)
    assert result["drift"] < result["drift_before"]


def test_a_whole_model_keeps_its_precision_and_a_grown_vocabulary_its_size(layerkeep, language):
    grown, words = tiny.llama(), tiny.tokenizer(44)
    grown.resize_token_embeddings(44, mean_resizing=False)
    adapter = counted(tiny.with_lora(copy.deepcopy(grown)), steps=5)
    adapter.save_pretrained("grown", save_embedding_layers=True)
    counted(grown, 0.003, 5).half().save_pretrained("whole")
    for name in ("whole", "grown"):
        words.save_pretrained(name)
        options = ("--new", "new.jsonl", "--out", f"{name}-out", "--steps", 0, "--strength", 0.1)
        printed(layerkeep, "repair", "base", name, *options, *QUICK)
        assert len(transformers.AutoTokenizer.from_pretrained(f"{name}-out")) == 44
    opened = transformers.AutoModelForCausalLM.from_pretrained("whole-out")
    assert (opened.dtype, opened.config.vocab_size) == (torch.float16, 44)
    drifts = [printed(layerkeep, "audit", "base", name, *QUICK)["drift"] for name in ("grown-out", "grown")]
    assert drifts[0] < drifts[1]


def test_embeddings_that_an_adapter_stored_stay_with_it(layerkeep, language):
    model = tiny.llama()
    model.model.embed_tokens.weight.data[14] = 0.5  # a spare row, given to a new token
    counted(tiny.with_lora(model), steps=3).save_pretrained("spare", save_embedding_layers=True)
    options = ("--new", "new.jsonl", "--out", "out", "--steps", 0, "--strength", 0.01)
    printed(layerkeep, "repair", "base", "spare", *options, *QUICK)
    row = peft.PeftModel.from_pretrained(tiny.llama(), "out").get_input_embeddings().weight[14]
    assert torch.allclose(row, torch.tensor(0.5), atol=0.02)


def test_a_timm_classifier_is_audited_on_labels_and_repaired_on_loose_images(layerkeep):
    save_timm_vit(Path("base"))
    save_model(nudged(timm.create_model("local-dir:base", pretrained=True)), "tuned.safetensors")
    write_images("old", ["red", "blue"])
    write_images("new", ["yellow"])
    Path("old/red").rename("old/7"), Path("old/blue").rename("old/9")
    found = printed(
        layerkeep, "audit", "base", "tuned.safetensors", "--old", "old", "--html", "a.html", *QUICK
    )
    assert found["accuracy"].keys() == {"before", "after"} and Path(found["changes"][0]["input"]).is_file()
    options = ("--new", "new/yellow", "--old", "old", "--out", "out", "--steps", 0, "--strength", 1)
    printed(layerkeep, "repair", "base", "tuned.safetensors", *options, *QUICK)
    save_bert("text")
    assert "do not belong together" in layerkeep("audit", "base", "text", "--old", "old").err
    assert timm.create_model("local-dir:out", pretrained=True).embed_dim == 16
    assert printed(layerkeep, "audit", "base", "out", "--old", "old", *QUICK)["drift"] < found["drift"]


def test_a_model_folder_and_a_function_are_models_too(layerkeep):
    shutil.copytree(FIXTURES / "model-format-1" / "image", "shop")
    write_images("old", ["red", "blue"])
    found = printed(layerkeep, "audit", "shop", "shop", "--old", "old", *QUICK)
    assert found["drift"] == 0 and found["accuracy"]["before"] == found["accuracy"]["after"]

    before, after = (f"{FIXTURES.parent}/promises/networks.py:{name}" for name in ("before", "after"))
    options = ("--new", "digits", "--old", "digits", "--out", "out", "--steps", 0, "--strength", 1)
    result = printed(layerkeep, "repair", before, after, *options, *QUICK)
    found = printed(layerkeep, "audit", before, "out/model.safetensors", "--old", "digits", *QUICK)
    assert 0 < found["drift"] < result["drift_before"]


def test_a_merge_of_an_encoders_tunings_has_all_their_classes(layerkeep):
    save_bert("base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    for name, classes in (("a", ["cat", "dog"]), ("b", ["dog", "fox", "owl"])):
        nudged(load("base", id2label=dict(enumerate(classes)))).save_pretrained(name)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    peft.get_peft_model(load("base", num_labels=3), lora).save_pretrained("c")
    Path("texts.csv").write_text("text\nw1 w2\nw3\nw4 w5 w6\n")
    result = printed(layerkeep, "merge", "base", "a", "b", "c", "--data", *["texts.csv"] * 3, "--out", "out")
    assert result["classes"] == ["cat", "dog", "fox", "owl", "3:0", "3:1", "3:2"]
    opened = load("out")
    assert list(opened.config.id2label.values()) == result["classes"]
    assert opened.classifier.weight[2:4].equal(load("b").classifier.weight[1:])
    assert transformers.AutoTokenizer.from_pretrained("out").tokenize("w1") == ["w1"]

    assert "is not a classifier" in layerkeep("audit", "base", "a", "--old", "texts.csv").err
    assert "in their order" in layerkeep("audit", "out", "b", "--old", "texts.csv").err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("audit base model.pt", "pickle"),
        ("audit base pickled", "pickle"),
        ("audit base nowhere", "no model 'nowhere'"),
        ("audit adapter base", "is an adapter"),
        ("audit shallow adapter", "do not belong together"),
        ("audit base shallow", "do not belong together"),
        ("audit base adapter --html new.jsonl", "would be lost"),
        ("audit base adapter --old new.jsonl --label-column text", "holds the texts"),
        ("audit base adapter --max-drift nan", "finite number"),
        ("repair base adapter --new new.jsonl --out adapter", "holds other files: "),
        ("repair base adapter --new new.jsonl --out new.jsonl", "is not a folder"),
        ("repair base adapter --new new.jsonl --out base/out", "lies inside"),
        ("repair base adapter --new new.jsonl --out new.jsonl/out", "Cannot make a folder"),
        ("repair base adapter --new missing.jsonl --out out", "no file or folder"),
        ("merge base adapter --data=new.jsonl new.jsonl --out out", "got 1 and 2"),
        ("merge base adapter adapter --data new,old.jsonl --out out", "got 2 and 1"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(layerkeep, language, command, message):
    tiny.llama(num_hidden_layers=1).save_pretrained("shallow")
    shutil.copytree("adapter", "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    for name in ("model.pt", "pickled/adapter_model.bin"):
        torch.save({}, name)
    before = files()
    finished = layerkeep(*command.split())
    assert finished.status == 2 and message in finished.err
    assert files() == before


def test_a_failed_write_leaves_nothing(layerkeep, language, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", fail)
    before = set(Path().iterdir())
    finished = layerkeep(
        "merge", "base", "adapter", "base", "--data", "new.jsonl", "new.jsonl", "--out", "out"
    )
    assert finished.status == 2 and "No space left" in finished.err
    assert set(Path().iterdir()) == before


def test_a_merge_keeps_what_the_second_tuning_changed_in_its_tokenizer(layerkeep, language):
    for name, template in (("chat", tiny.TEMPLATE), ("other", "{{ messages }}")):
        shutil.copytree("adapter", name)
        words = tiny.tokenizer()
        words.chat_template, words.eos_token = template, "<turn>"
        words.save_pretrained(name)
    data = ("--data", "new.jsonl", "new.jsonl", "--out", "out", *QUICK)
    assert "changed chat_template in the tokenizer" in layerkeep("merge", "base", "chat", "other", *data).err
    result = printed(layerkeep, "merge", "base", "adapter", "chat", *data)
    words = transformers.AutoTokenizer.from_pretrained("out")
    assert (words.chat_template, words.eos_token) == (tiny.TEMPLATE, "<turn>")
    assert [task["agreement"] for task in result["tasks"]] == [1, 1]


@pytest.mark.parametrize(("task", "lost"), [(None, "classifier.bias"), ("SEQ_CLS", "bert.pooler.dense.bias")])
def test_a_layer_that_no_folder_holds_is_not_made_up(layerkeep, task, lost):
    save_bert("base")
    load = transformers.AutoModelForMaskedLM if task else transformers.AutoModel
    load.from_pretrained("base").save_pretrained("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2)).save_pretrained("a")
    Path("texts.txt").write_text("w1 w2\nw3\n")
    finished = layerkeep("merge", "base", "a", "a", "--data", "texts.txt", "texts.txt", "--out", "out")
    assert finished.status == 2 and lost in finished.err and not Path("out").exists()


def test_rows_are_read_up_to_the_models_limit_and_a_cut_is_named(layerkeep):
    base = tiny.llama(num_hidden_layers=1, max_position_embeddings=600)
    for name, model in (("base", base), ("tuned", tuned := nudged(base))):
        model.save_pretrained(name)
    tiny.tokenizer().save_pretrained("base")
    tokens = torch.cat([torch.full((1, 512), 5), torch.randint(4, 40, (1, 200))], 1)
    for length in (590, 712):
        Path("old.txt").write_text(" ".join(f"w{token}" for token in tokens[0, :length]))
        finished = layerkeep("audit", "base", "tuned", "--old", "old.txt", "--json")
        read = torch.cat([tokens[:, :length], torch.zeros(1, 1).long()], 1)[:, :600]
        expected = tiny.true_drift(base, tuned, [{"input_ids": read}])
        assert json.loads(finished.out)["drift"] == pytest.approx(expected, rel=1e-3)
        assert finished.err.count("cut to their first 600 tokens") == (length > 600)


@pytest.mark.parametrize(
    "table", ["text,label\nw1,a\nw2,\nw3,b\n", "text,topic,tag\nw1,a,b\nw2,a,b\nw3,a,b\n"]
)
def test_a_classifiers_repair_reads_no_labels_and_names_a_cut(layerkeep, table):
    save_bert("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    model.save_pretrained("base"), nudged(model).save_pretrained("tuned")
    Path("new.csv").write_text(table.replace("w3", "w3 " * 600))
    options = ("--new", "new.csv", "--old", "new.csv", "--out", "out", "--steps", 0, "--strength", 1)
    finished = layerkeep("repair", "base", "tuned", *options)
    assert finished.status == 0 and "the model takes no more" in finished.err


def test_an_audit_holds_one_photo_at_its_full_size_and_draws_none(layerkeep, monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    )
    model.save_pretrained("base"), nudged(model).save_pretrained("tuned")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("base")
    Path("old").mkdir()
    for number in range(4):
        Image.new("RGB", (800, 600), (60 * number, 0, 0)).save(f"old/{number}.jpg")
    alive, read, drawn = [], Examples.read, []

    def watched(examples, index):
        assert not any(image() and image().width == 800 for image in alive)
        alive.append(weakref.ref(image := read(examples, index)))
        return image

    monkeypatch.setattr(Examples, "read", watched)
    monkeypatch.setattr("matplotlib.axes.Axes.imshow", lambda _, image: drawn.append(image.size))
    assert layerkeep("audit", "base", "tuned", "--old", "old", "--html", "page.html").status == 0
    assert drawn == [(320, 240)] * 4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_temporary_folder_is_explained(layerkeep, language, monkeypatch):
    monkeypatch.setattr("layerkeep.calling.batch_store.MEMORY_BYTES", 0)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    finished = layerkeep("repair", "base", "adapter", "--new", "new.jsonl", "--out", "out")
    assert finished.status == 2 and "TMPDIR" in finished.err
