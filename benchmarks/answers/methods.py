"""The methods that are compared. Each is named by its kind and its options, as in `plain:rate=3e-4`."""

import ast
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
from jobs import Job
from models import load_model, load_tokenizer
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq
from tuning import RATE, arguments, as_tokens, tune, with_adapter

import layerkeep as lk
from layerkeep.integrations.transformers import KeeperCallback
from layerkeep.schedules import relative_to_median

WEIGHTS = Path("runs/benchmarks/answers")


@dataclass(frozen=True)
class Run:
    model: str
    jobs: tuple[str, ...]
    """Taught in a row. A run does the last, on top of the stored runs of those before it."""
    method: str
    seed: int

    @property
    def weights(self) -> Path:
        return WEIGHTS / f"{self.model} {'+'.join(self.jobs)} {self.method} {self.seed}.safetensors"

    def tokenizer(self) -> Any:
        return load_tokenizer(self.model)

    def start(self) -> Any:
        """The model before this run, with a fresh adapter."""
        if len(self.jobs) > 1:
            method = self.method if len(self.jobs) > 2 else self.method.replace("keeping", "default")
            model = replace(self, jobs=self.jobs[:-1], method=method).end().merge_and_unload()
        else:
            model = load_model(self.model, attn_implementation="eager")  # the quickest on a CPU
        return with_adapter(model, self.seed)

    def end(self) -> Any:
        model = self.start()
        peft.set_peft_model_state_dict(model, load_file(self.weights))
        return model

    def perform(self, jobs: list[Job]) -> tuple[Any, float | None]:
        """The tuned model, and the drift that the method reported."""
        WEIGHTS.mkdir(parents=True, exist_ok=True)
        kind, _, listed = self.method.partition(":")
        pairs = (option.split("=") for option in listed.split(",") if option)
        model, drift = METHODS[kind](self, jobs, **{key: ast.literal_eval(value) for key, value in pairs})
        save_file(peft.get_peft_model_state_dict(model), self.weights)
        return model.merge_and_unload().eval(), drift


def base(run: Run, jobs: list[Job]) -> tuple[Any, None]:
    return run.start(), None


def plain(run: Run, jobs: list[Job], rate: float = RATE) -> tuple[Any, None]:
    tune(model := run.start(), run.tokenizer(), jobs[-1], run.seed, rate)
    return model, None


def wise(run: Run, jobs: list[Job], share: float) -> tuple[Any, None]:
    """WiSE-FT (Wortsman et al., 2022): a share of the plain run's update."""
    model = replace(run, method="plain").end()
    for name, value in model.named_parameters():
        if "lora_B" in name:
            value.data *= share
    return model, None


def replay(run: Run, jobs: list[Job], rows: int = 3) -> tuple[Any, None]:
    """Conversations that the model wrote join the data, about `rows` of them in each batch."""
    model, tokenizer, job = run.start(), run.tokenizer(), jobs[-1]
    written = lk.self_generated(model, tokenizer, samples=160, length=44, chat=True, seed=run.seed)
    old = [
        {key: batch[key][row][mask.bool()].tolist() for key in ("input_ids", "labels")}
        for batch in written
        for row, mask in enumerate(batch["attention_mask"])
    ]
    new = as_tokens(tokenizer, job.pairs)
    new *= max(1, round(len(old) * job.batch / rows / len(new)))
    old *= max(1, round(len(new) * rows / job.batch / len(old)))
    tune(model, tokenizer, job._replace(batch=job.batch + rows), run.seed, rows=new + old)
    return model, None


def sdft(run: Run, jobs: list[Job], rate: float = RATE, **options: Any) -> tuple[Any, None]:
    """TRL's SDFT (arXiv 2601.19897): the teacher is the base, which is shown the row's answer."""
    from trl.experimental.sdft import SDFTConfig, SDFTTrainer

    rows = [
        {"prompt": [{"role": "user", "content": prompt}], "privileged_context": answer}
        for prompt, answer in jobs[-1].pairs
    ]
    options = {
        "teacher_prompt_template": "{prompt}\n\nAnswer like this: {privileged_context}",
        "num_generations": 1,
        "max_completion_length": 16,
        "gradient_checkpointing": False,
        "bf16": False,
    } | options
    with tempfile.TemporaryDirectory() as folder:
        settings = SDFTConfig(**arguments(folder, jobs[-1], run.seed, rate), **options)
        trainer = SDFTTrainer(
            run.start(), settings, datasets.Dataset.from_list(rows), processing_class=run.tokenizer()
        )
        trainer.train()
    return trainer.model, None


def default(run: Run, jobs: list[Job], **options: Any) -> tuple[Any, float | None]:
    model, callback = run.start(), KeeperCallback(summary=False, **options)
    drift = tune(model, run.tokenizer(), jobs[-1], run.seed, callbacks=[callback])
    callback.keeper.save(run.weights.with_suffix(".keeper"))
    return model, drift


def keeping(run: Run, jobs: list[Job]) -> tuple[Any, float | None]:
    """The default, given the earlier jobs' prompts."""
    return default(run, jobs, keep=[prompt for job in jobs[:-1] for prompt, _ in job.pairs[:64]])


def general(run: Run, jobs: list[Job], samples: int = 128, **options: Any) -> tuple[Any, float | None]:
    """Only text that is sampled from nothing: with curvature, or with importance="probes" by the KL term."""
    written = lk.self_generated(run.start(), run.tokenizer(), samples=samples, length=36, seed=run.seed)
    return default(run, jobs, data=written, **options)


def part(run: Run, jobs: list[Job], near: float) -> tuple[Any, float | None]:
    """The default, with another share of near inputs."""
    with mock.patch("layerkeep.writing.generation._NEAR_SHARE", near):
        return default(run, jobs)


def by_layer(run: Run, jobs: list[Job]) -> tuple[Any, float | None]:
    """The default with the paper's weights by layer, from a rough profile: `lk.Measured` would take hours."""
    model = run.start().float()
    written = lk.self_generated(model, run.tokenizer(), samples=4, length=16, chat=False, seed=run.seed)
    found = lk.profile(model, written, max_steps=4).eigenvalues
    return default(run, jobs, schedule=relative_to_median(found))


def repair(run: Run, jobs: list[Job]) -> tuple[Any, None]:
    """`layerkeep.repair` of the plain run."""
    tuned, tokenizer = replace(run, method="plain").end(), run.tokenizer()
    rows = as_tokens(tokenizer, jobs[-1].pairs)
    new = DataLoader(rows, 4, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    return lk.repair(run.start().unload(), tuned, new=new, tokenizer=tokenizer, seed=run.seed), None


METHODS: dict[str, Callable[..., tuple[Any, float | None]]] = {
    method.__name__: method
    for method in (
        base,
        plain,
        wise,
        replay,
        sdft,
        default,
        keeping,
        general,
        part,
        by_layer,
        repair,
    )
}
