"""The peak memory of `layerkeep repair --steps 0` on a whole bfloat16 Llama of a billion random weights.

The checkpoints take 4.2 GB of the temporary folder, and the repair as much again.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers

SHAPE = {"hidden_size": 1280, "intermediate_size": 3584, "num_hidden_layers": 54, "num_key_value_heads": 5}
VOCABULARY, ROWS, WORDS = 32000, 5, 6


def measure() -> dict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, __file__, name], check=True)  # so that its memory is gone again
        command = "repair base tuned --new new.jsonl --old old.jsonl --out out --steps 0 --strength 1 --json"
        with (folder / "printed.json").open("w") as printed:
            process = subprocess.Popen(
                [sys.executable, "-m", "layerkeep", *command.split()], cwd=folder, stdout=printed
            )
            own = 0
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                own = max(own, _own_kib(process.pid))
                time.sleep(0.2)
        _, status, usage = ended
        assert status == 0
        return {
            "weights": int((folder / "count").read_text()),
            "peak_gib": usage.ru_maxrss / 2**20,
            "without_mapped_files_gib": own / 2**20,
            "seconds": round(usage.ru_utime + usage.ru_stime),
            "printed": json.loads((folder / "printed.json").read_text()),
        }


def _own_kib(process: int) -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("RssAnon")), 0)


@torch.no_grad()
def _write_inputs(folder: Path) -> None:
    words = [f"w{number}" for number in range(VOCABULARY)]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "w0")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="w2")
    with torch.device("meta"):
        config = transformers.LlamaConfig(**SHAPE, vocab_size=VOCABULARY, num_attention_heads=20)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    # Drawing a billion would take minutes.
    noise = (0.02 * torch.randn(VOCABULARY * SHAPE["hidden_size"] + 2**20)).bfloat16()

    def some_noise(like: torch.Tensor) -> torch.Tensor:
        return noise[random.randrange(2**20) :][: like.numel()].view_as(like)

    random.seed(0)
    for value in model.parameters():
        value.copy_(some_noise(value) + (value.ndim == 1))
    model.lm_head.weight *= 5
    model.save_pretrained(folder / "base")
    for value in model.parameters():
        value.add_(some_noise(value), alpha=0.05)
    model.lm_head.weight *= 0.2  # a flatter guess is a gain on random text, and a repair needs one
    model.save_pretrained(folder / "tuned")
    for name in ("base", "tuned"):
        tokenizer.save_pretrained(folder / name)
    for name in ("old", "new"):
        rows = (json.dumps({"text": " ".join(random.choices(words, k=WORDS))}) for _ in range(ROWS))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    (folder / "count").write_text(str(model.num_parameters()))


if __name__ == "__main__":
    _write_inputs(Path(sys.argv[1]))
