"""A few steps of a Trainer on one of the tiny kinds."""

import numpy as np
import torch
import transformers
from tiny_kinds import COUNT, WORDS, collate

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
STEPS = {"max_steps": 4, "learning_rate": 0.01, "per_device_train_batch_size": 6}


def made(case):
    torch.manual_seed(0)
    return case.make().eval(), [case.row() for _ in range(COUNT)]


def train(folder, case, model, rows, callback, resume=None, **options):
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), remove_unused_columns=False, **QUIET | STEPS | options),
        train_dataset=rows,
        data_collator=collate,
        processing_class=case.processor(),
        callbacks=[callback] if callback else [],
    )
    trainer.train(resume and str(folder / resume))
    return trainer


def texts(count, seed=0):
    return [" ".join(row) for row in np.random.default_rng(seed).choice(WORDS, (count, 5))]
