"""Audits of LoRA tunings. The texts, the training and the scoring are those of ../language."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from watching import trained_once

import layerkeep as lk

sys.path.append(str(Path(__file__).parents[1] / "language"))
from evaluation import OldText
from settings import PYTHIA_14M, PYTHIA_70M, Setting
from texts import Texts
from transformers import AutoTokenizer
from tuning import adamw, completion_loss, descend, load_model, make_trainable

RATE = 5e-4  # plain tuning's best on validation data
SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("pythia-14m", PYTHIA_14M, "gsm8k", 96, RATE),
        Setting("pythia-70m", PYTHIA_70M, "e2e", 64, RATE, old_test_passages=12),
        Setting("distilgpt2", "distilbert/distilgpt2", "e2e", 64, 2 * RATE, steps=20, old_test_passages=12),
    )
}


class Tuning:
    def __init__(self, name: str, data: Path) -> None:
        self.setting = setting = SETTINGS[name]
        self.base, self.tokenizer = load_model(setting), AutoTokenizer.from_pretrained(setting.model)
        self.texts = Texts(data, setting, self.tokenizer)
        self.tuned = make_trainable(copy.deepcopy(self.base), setting, seed=0)
        self.batches = self.texts.batches(0, setting.steps, setting.batch)
        trained_once(name, self.tuned, self.training(self.tuned))
        old = self.texts.old
        with torch.no_grad():
            self.old = OldText(self.base, old["wikitext"] + old["lambada"])

    def training(self, model: torch.nn.Module) -> Iterator[None]:
        optimizer = adamw(model.train(), self.setting.first_rate)
        for batch in self.batches:
            yield descend(optimizer, completion_loss(model, batch))


def audit(name: str, data: Path) -> dict:
    tuning = Tuning(name, data)
    found = lk.audit(tuning.base, tuning.tuned, tokenizer=tuning.tokenizer, samples=64, checks=False)
    with torch.no_grad():
        true_drift = tuning.old.drift(tuning.tuned)
    return {
        "drift": found.drift,
        "interval": found.interval,
        "true_drift": true_drift,
        "sizes": asdict(tuning.setting),
    }
