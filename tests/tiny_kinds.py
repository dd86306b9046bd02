"""A tiny stock model of each kind, with its processor, its task's rows, and the layers of its outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf

WORDS = [f"w{number}" for number in range(35)]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
IMAGE = len(TOKENS)
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BERT = {**LAYERS, "vocab_size": len(TOKENS), "initializer_range": 0.4}
VISION = {**LAYERS, "image_size": 16, "patch_size": 8}
COUNT = 18


class Case(NamedTuple):
    make: Callable[[], Any]
    processor: Callable[[], Any]
    row: Callable[[], dict]
    outputs: tuple
    """For each output the name of a weight, with the rows of it that give only that output."""
    likelihood: str


def tokenizer():
    return hf.BertTokenizer(vocab={token: number for number, token in enumerate(TOKENS)})


def images():
    return hf.ViTImageProcessor(size={"height": 16, "width": 16})


def tokens(length=6):
    return torch.randint(5, len(TOKENS), (length,))


def text(**more):
    return {"input_ids": tokens(), "attention_mask": torch.ones(6).long(), **more}


def picture(**more):
    return {"pixel_values": torch.randn(3, 16, 16), **more}


def bert(head, **options):
    return lambda: getattr(hf, f"Bert{head}")(hf.BertConfig(**BERT, **options))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": len(TOKENS)}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(decoder_start_token_id=0, max_position_embeddings=12, **sizes)
    )
    model.generation_config.eos_token_id = 3
    return model


def whisper():
    sides = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = hf.WhisperConfig(
        vocab_size=len(TOKENS), d_model=16, num_mel_bins=8, max_source_positions=50, max_target_positions=12,
        pad_token_id=0, bos_token_id=2, eos_token_id=3, decoder_start_token_id=2, suppress_tokens=None,
        begin_suppress_tokens=None, init_std=0.3, **sides,
    )  # fmt: skip
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config.update(
        is_multilingual=True, no_timestamps_token_id=34, lang_to_id={"<|en|>": 30, "<|de|>": 31},
        task_to_id={"transcribe": 32, "translate": 33}, allow_custom_entries=True, _from_model_config=False,
    )  # fmt: skip
    return model


def ctc():
    config = hf.Wav2Vec2Config(
        **BERT, conv_dim=(8, 8), conv_stride=(4, 4), conv_kernel=(8, 4), num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2, feat_extract_norm="layer", do_stable_layer_norm=True,
        mask_time_prob=0.0,
    )  # fmt: skip
    return hf.Wav2Vec2ForCTC(config)


def detector():
    config = hf.YolosConfig(**VISION | {"image_size": [16, 16]}, num_detection_tokens=3, num_labels=3)
    return hf.YolosForObjectDetection(config)


def segmenter():
    config = hf.SegformerConfig(
        num_encoder_blocks=1, depths=[1], sr_ratios=[1], hidden_sizes=[8], patch_sizes=[7], strides=[4],
        num_attention_heads=[1], mlp_ratios=[2], decoder_hidden_size=8, num_labels=4, initializer_range=0.3,
    )  # fmt: skip
    return hf.SegformerForSemanticSegmentation(config)


def clip():
    words = {**LAYERS, "vocab_size": len(TOKENS), "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    return hf.CLIPModel(hf.CLIPConfig(text_config=words, vision_config=VISION, projection_dim=8))


def llava():
    words = hf.LlamaConfig(
        **BERT | {"vocab_size": IMAGE + 1}, bos_token_id=2, eos_token_id=3, max_position_embeddings=40
    )
    config = hf.LlavaConfig(
        text_config=words,
        vision_config=hf.CLIPVisionConfig(**VISION),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config)


def llava_processor():
    words = tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    words.model_input_names = ["input_ids", "attention_mask"]
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return hf.LlavaProcessor(images(), words, patch_size=8, **options)


def llava_row():
    row = torch.cat([torch.full((4,), IMAGE), tokens()])
    return picture(
        input_ids=row, attention_mask=torch.ones_like(row), labels=row.where(torch.arange(10) > 6, -100)
    )


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    bert("Model")().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu")


def objects():
    return {"class_labels": torch.tensor([1]), "boxes": torch.full((1, 4), 0.3)}


ALL = slice(None)
CASES = {
    "classifier": Case(
        bert("ForSequenceClassification", num_labels=3), tokenizer, lambda: text(labels=torch.tensor(1)),
        (("classifier.weight", ALL),), "categorical",
    ),
    "reward": Case(
        bert("ForSequenceClassification", num_labels=1), tokenizer, lambda: text(labels=torch.rand(())),
        (("classifier.weight", ALL),), "gaussian",
    ),
    "tagger": Case(
        bert("ForTokenClassification", num_labels=4), tokenizer, lambda: text(labels=tokens() % 4),
        (("classifier.weight", ALL),), "masked-lm",
    ),
    "masked": Case(
        bert("ForMaskedLM"), tokenizer, lambda: text(labels=tokens()),
        (("cls.predictions.transform.dense.weight", ALL),), "masked-lm",
    ),
    "extractive": Case(
        bert("ForQuestionAnswering"), tokenizer,
        lambda: text(start_positions=torch.tensor(1), end_positions=torch.tensor(3)),
        (("qa_outputs.weight", 0), ("qa_outputs.weight", 1)), "categorical",
    ),
    "seq2seq": Case(
        t5, tokenizer, lambda: text(labels=tokens(4)),
        (("decoder.final_layer_norm.weight", ALL),), "masked-lm"
    ),
    "whisper": Case(
        whisper,
        lambda: hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1), tokenizer()),
        lambda: {"input_features": torch.randn(8, 100), "labels": tokens(4)},
        (("model.decoder.layer_norm.weight", ALL),), "masked-lm",
    ),
    "ctc": Case(
        ctc,
        lambda: hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(return_attention_mask=True), tokenizer()),
        lambda: {"input_values": torch.randn(200), "labels": tokens(3)},
        (("lm_head.weight", ALL),), "masked-lm",
    ),
    "detector": Case(
        detector, images, lambda: picture(labels=objects()),
        (("class_labels_classifier.layers.2.bias", ALL), ("bbox_predictor.layers.2.bias", ALL)),
        "categorical+gaussian",
    ),
    "segmenter": Case(
        segmenter, images, lambda: picture(labels=torch.randint(4, (16, 16))),
        (("decode_head.classifier.bias", ALL),), "categorical",
    ),
    "two towers": Case(
        clip, lambda: hf.CLIPProcessor(images(), tokenizer()),
        lambda: picture(input_ids=torch.cat([tokens(), torch.tensor([3])])),
        (("text_projection.weight", ALL), ("visual_projection.weight", ALL)), "cosine",
    ),
    "vision-language": Case(
        llava, llava_processor, llava_row,
        (("lm_head.weight", ALL), ("model.multi_modal_projector.linear_2.weight", ALL)), "causal-lm",
    ),
}  # fmt: skip


def collate(rows):
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    batch = {key: each if isinstance(each[0], dict) else torch.stack(each) for key, each in columns.items()}
    return batch if "labels" in batch or "start_positions" in batch else batch | {"return_loss": True}


@torch.no_grad()
def wreck(model, name, rows=ALL, size=3.0):
    weight = model.get_parameter(name)[rows]
    weight += size * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
