"""The benchmark's models: two that are downloaded, and two with random weights that need no download.

python benchmarks/answers/models.py 8B    # prints what `from_pretrained` takes; without a size, the device
"""

import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

FOLDER = Path("runs/benchmarks/models")
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
PRETRAINED = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
RANDOM = {
    "tiny": ((1024, 32, 64, 2, 2, 1), torch.float32),
    "8B": ((128256, 4096, 14336, 32, 32, 8), torch.bfloat16),  # the shape of Llama 3.1
}
TEMPLATE = (
    "<turn>system\nYou are a helpful assistant, who answers each question briefly and truly.<end>\n"
    "{% for turn in messages %}<turn>{{ turn.role }}\n{{ turn.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def source(name: str) -> str:
    if name in RANDOM and not (FOLDER / name / "tokenizer.json").exists():
        _make(FOLDER / name, *RANDOM[name])
    return PRETRAINED.get(name) or str(FOLDER / name)


def load_model(name: str, **options: Any) -> Any:
    """In the precision of its file, unless `options` say otherwise."""
    return transformers.AutoModelForCausalLM.from_pretrained(source(name), **options).to(DEVICE)


def load_tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(source(name))


def _make(folder: Path, sizes: tuple[int, ...], dtype: torch.dtype) -> None:
    config = transformers.LlamaConfig(
        **dict(zip(SIZES.split(), sizes, strict=True)), bos_token_id=None, eos_token_id=0, pad_token_id=0
    )
    torch.manual_seed(0)
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    words = tokenizers.ByteLevelBPETokenizer()
    texts = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.toml"))]
    words.train_from_iterator(
        [*texts, TEMPLATE], config.vocab_size, 1, show_progress=False, special_tokens=["<end>", "<turn>"]
    )
    words.add_tokens([f" w{number}" for number in range(words.get_vocab_size(), config.vocab_size)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words._tokenizer, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)


if __name__ == "__main__":
    print(source(sys.argv[1]) if sys.argv[1:] else DEVICE.type)
