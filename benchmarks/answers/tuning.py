"""One LoRA tuning under Trainer, with or without protection."""

import tempfile
from collections.abc import Sequence
from typing import Any

import peft
import transformers
from answering import prompt_tokens
from jobs import Job

RATE = 1e-3


def as_tokens(tokenizer: Any, pairs: list[tuple[str, str]]) -> list[dict[str, list[int]]]:
    """Only the answers are scored."""
    rows = []
    for prompt, answer in pairs:
        asked = prompt_tokens(tokenizer, prompt)
        answered = [*tokenizer(answer, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        rows.append({"input_ids": asked + answered, "labels": [-100] * len(asked) + answered})
    return rows


def with_adapter(model: Any, seed: int) -> Any:
    transformers.set_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


def arguments(folder: str, job: Job, seed: int, rate: float) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "max_steps": job.steps,
        "per_device_train_batch_size": job.batch,
        "learning_rate": rate,
        "seed": seed,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "report_to": [],
    }


def tune(
    model: Any,
    tokenizer: Any,
    job: Job,
    seed: int,
    rate: float = RATE,
    callbacks: Sequence[Any] = (),
    rows: list[dict[str, list[int]]] | None = None,
    **more: Any,
) -> float | None:
    """Gives the last drift that was logged. `rows` replace the job's, and `more` are the trainer's."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments(folder, job, seed, rate) | more),
            transformers.DataCollatorForSeq2Seq(tokenizer),
            rows or as_tokens(tokenizer, job.pairs),
            processing_class=tokenizer,
            callbacks=list(callbacks),
        )
        trainer.train()
    return trainer.state.log_history[-1].get("drift")
