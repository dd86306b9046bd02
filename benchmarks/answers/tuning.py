"""One LoRA tuning under Trainer, with or without protection."""

import tempfile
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


def tune(
    model: Any, tokenizer: Any, job: Job, seed: int, rate: float = RATE, callback: Any = None, **more: Any
) -> float | None:
    """Gives the last drift that was logged. `more` may replace the job's `rows` and `batch`."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=more.get("batch", job.batch),
            learning_rate=rate,
            seed=seed,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            transformers.DataCollatorForSeq2Seq(tokenizer),
            more.get("rows") or as_tokens(tokenizer, job.pairs),
            processing_class=tokenizer,
            callbacks=[callback] if callback else [],
        )
        trainer.train()
    return trainer.state.log_history[-1].get("drift")
