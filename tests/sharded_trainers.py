"""Accelerate, Trainer and TRL under FSDP2. Without a process group, each run is the plain one."""

import contextlib
import os
from functools import partial
from unittest import mock

import datasets
import tiny_language_models as language
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from keeper_cases import assert_identical
from sharded_cases import EPS_ABOVE_ROUNDING, outcome, own_rows, whole_weights
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import layerkeep as lk
from layerkeep.integrations.transformers import KeeperCallback

STEPS, ROWS = 2, 12
llama = partial(language.llama, num_hidden_layers=1)


@contextlib.contextmanager
def fsdp_on_the_cpu():
    """Accelerate turns FSDP on only where it finds accelerators. This is all that has to be changed."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        initialise(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    def on_cpu_mesh(module, shard=fsdp.fully_shard, **options):
        return shard(module, **options | {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))})

    AcceleratorState._reset_state(reset_partial_state=True)
    with (
        mock.patch.object(AcceleratorState, "__init__", with_fsdp),
        mock.patch.object(fsdp, "fully_shard", on_cpu_mesh),
        mock.patch.dict(os.environ),
        contextlib.ExitStack() as undo,
    ):
        undo.callback(AcceleratorState._reset_state, reset_partial_state=True)
        yield


def sharded_outcome(model, keeper):
    assert isinstance(model, fsdp.FSDPModule) == dist.is_initialized()
    return outcome(model, keeper)


@fsdp_on_the_cpu()
def through_accelerate(folder):
    plugin = None
    if dist.is_initialized():
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator, model = Accelerator(cpu=True, fsdp_plugin=plugin), llama()
    model, optimizer = accelerator.prepare(model, language.adam(model, 2e-3, eps=EPS_ABOVE_ROUNDING))
    keeper, batches = lk.Keeper(model), own_rows(language.counting(STEPS))
    keeper.consolidate(language.written_by(model, 12))
    accelerator.register_for_checkpointing(keeper)
    checkpoint, ends = str(folder / f"accelerate {dist.is_initialized()}"), []
    with keeper.attach(optimizer):
        language.train(model, optimizer, batches[:1])
        accelerator.save_state(checkpoint)
        accelerator.wait_for_everyone()
        for is_again in (False, True):
            if is_again:
                accelerator.load_state(checkpoint)
            language.train(model, optimizer, batches[1:])
            ends.append(whole_weights(model))
    assert_identical(*ends)
    return sharded_outcome(model, keeper)


def trained_and_resumed(make_trainer, folder):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    folder = folder.with_name(f"{folder.name} on {ranks}")
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False, "max_steps": STEPS}
    options |= {"learning_rate": 2e-3, "logging_steps": 2, "save_steps": 1, "output_dir": str(folder)}
    options |= {"per_device_train_batch_size": ROWS // ranks, "train_sampling_strategy": "sequential"}
    options |= {"adam_epsilon": EPS_ABOVE_ROUNDING}
    options |= {"fsdp": True} if ranks > 1 else {}
    outcomes = []
    for checkpoint in (None, str(folder / "checkpoint-1")):
        with fsdp_on_the_cpu():
            trainer, callback = make_trainer(options)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train(checkpoint)
            assert trainer.state.log_history[-1]["drift"] > 0
            outcomes.append(sharded_outcome(trainer.model, callback.keeper))
    assert_identical(*(each["weights"] for each in outcomes))
    return outcomes[0]


def through_trainer(folder):
    """The whole model, with a Keeper that was consolidated before the trainer shards it."""

    def make_trainer(options):
        keeper = lk.Keeper(model := llama())
        keeper.consolidate(language.written_by(model, 12))
        rows = [{"input_ids": row, "labels": row} for row in torch.cat(language.counting(STEPS, ROWS))]
        arguments, callback = transformers.TrainingArguments(**options), KeeperCallback(keeper)
        return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]), callback

    return trained_and_resumed(make_trainer, folder / "trainer")


def through_trl(folder):
    """LoRA, with a callback that samples its own text from the sharded model."""

    def make_trainer(options):
        rows = datasets.Dataset.from_dict({"input_ids": torch.cat(language.counting(STEPS, ROWS)).tolist()})
        callback = KeeperCallback()
        trainer = trl.SFTTrainer(
            llama(),
            # Two steps at the usual rate leave so little drift that rounding is 1e-4 of it.
            trl.SFTConfig(**options | {"learning_rate": 0.03}),
            train_dataset=rows,
            processing_class=language.tokenizer(),
            peft_config=language.lora(),
            callbacks=[callback],
        )
        return trainer, callback

    short = partial(lk.self_generated, samples=12, length=8)
    with mock.patch("layerkeep.integrations.trainer_text.self_generated", short):
        return trained_and_resumed(make_trainer, folder / "trl")


RUNS = {"Accelerate": through_accelerate, "Trainer": through_trainer, "TRL": through_trl}
