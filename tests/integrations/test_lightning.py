import lightning
import pytest
import torch
import trainer_cases as cases
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, TensorDataset
from trainer_cases import PROTECTIONS, after_old_task, weights

import layerkeep as lk
from layerkeep.integrations.lightning import KeeperCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning:lightning")

# After each of three epochs but the first, a Kronecker update is still due.
EPOCH = 7


class Module(lightning.LightningModule):
    def __init__(self, network, make_optimizer=cases.adam):
        super().__init__()
        self.network, self.make_optimizer = network, make_optimizer

    def training_step(self, batch, index):
        return self.network(*batch)["loss"]

    test_step = training_step

    def configure_optimizers(self):
        return self.make_optimizer(self)


class ManualModule(Module):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        cases.train(self.network, self.optimizers(), [batch])


def loader(size=8, dtype=torch.float64):
    return DataLoader(TensorDataset(*cases.task(2, 8 * EPOCH, dtype)), batch_size=size)


def make_trainer(keeper, folder=None, **changes):
    callbacks = [KeeperCallback(keeper)] if keeper else []
    if folder:
        callbacks.append(ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "accelerator": "cpu", "enable_checkpointing": bool(folder)}
    return lightning.Trainer(callbacks=callbacks, **quiet | options | changes)


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize("accumulation", [1, 4])
def test_equals_a_plain_loop_whatever_the_accumulation(protection, accumulation):
    expected, expected_keeper = cases.by_plain_loop(protection, cases.batches(2, EPOCH) * 3, clip=0.5)
    model, keeper = after_old_task(protection)
    trainer = make_trainer(keeper, accumulate_grad_batches=accumulation, gradient_clip_val=0.5)
    trainer.fit(Module(model), loader(8 // accumulation))
    torch.testing.assert_close(weights(model), weights(expected))
    if protection == "si":
        # Backward runs inside step(closure), so a pre-hook would have read no gradient or an old one.
        torch.testing.assert_close(cases.path_integral(keeper), cases.path_integral(expected_keeper))
    keeper.attach(cases.adam(model))  # refused if the callback had stayed attached


@pytest.mark.parametrize("kind", [Module, ManualModule])
def test_the_penalty_gradient_of_other_optimizers_survives_the_closure(kind):
    def rmsprop(model):
        return torch.optim.RMSprop(model.parameters(), lr=1e-3)

    expected, _ = cases.by_plain_loop("fisher", cases.batches(2, EPOCH), make_optimizer=rmsprop)
    model, keeper = after_old_task("fisher")
    make_trainer(keeper, max_epochs=1).fit(kind(model, rmsprop), loader())
    torch.testing.assert_close(weights(model), weights(expected))


@pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")
@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_resumed_run_equals_an_unbroken_one(protection, tmp_path):
    unbroken, unbroken_keeper = after_old_task(protection)
    make_trainer(unbroken_keeper, tmp_path / "unbroken").fit(Module(unbroken), loader())
    model, keeper = after_old_task(protection)
    make_trainer(keeper, tmp_path / "short", max_epochs=2).fit(Module(model), loader())

    for path in (tmp_path / "short" / "epoch=1.ckpt", tmp_path / "unbroken" / "epoch=2.ckpt"):
        model = cases.Network().double()
        keeper = lk.Keeper(model)
        make_trainer(keeper).fit(Module(model), loader(), ckpt_path=path, weights_only=True)
        assert torch.equal(weights(model), weights(unbroken))
        cases.assert_same_state(keeper, unbroken_keeper)


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_stays_near_full_precision(protection, precision):
    data = cases.batches(2, EPOCH, dtype=torch.float32) * 2
    expected, _ = cases.by_plain_loop(protection, data, clip=0.5)
    plain, _ = after_old_task(protection, torch.float32)
    cases.train(plain, cases.adam(plain), data, clip=0.5)

    model, keeper = after_old_task(protection, torch.float32)
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if precision == "16-mixed" else None
    trainer = make_trainer(
        keeper, max_epochs=2, gradient_clip_val=0.5, plugins=[MixedPrecision(precision, "cpu", scaler)]
    )
    trainer.fit(Module(model), loader(dtype=torch.float32))
    assert weights(model).dist(weights(expected)) < 0.2 * weights(plain).dist(weights(expected))


def test_lora_stays_within_a_budget():
    model = get_peft_model(cases.Network().double(), LoraConfig(r=2, target_modules=["layers.0", "layers.2"]))
    make_trainer(None).fit(Module(model), loader())
    keeper, before = lk.Keeper(model, budget=1e-4), weights(model)
    keeper.consolidate(cases.batches(1, 6))
    make_trainer(keeper).fit(Module(model), loader())
    assert not torch.equal(weights(model), before)
    assert 0.3e-4 < keeper.forecast().total <= 1.001e-4


def test_a_checkpoint_holds_weights_that_have_had_their_pull(tmp_path):
    expected, _ = cases.by_plain_loop("kronecker", cases.batches(2, EPOCH) * 2)
    model, keeper = after_old_task("kronecker")
    trainer = make_trainer(keeper, enable_checkpointing=True)
    trainer.callbacks[1:] = [ModelCheckpoint(tmp_path, "second", every_n_epochs=2)]
    trainer.fit(module := Module(model), loader())
    module.load_state_dict(torch.load(tmp_path / "second.ckpt")["state_dict"])
    torch.testing.assert_close(weights(model), weights(expected))


def test_a_resume_without_the_state_fails(tmp_path):
    model, keeper = after_old_task("fisher")
    make_trainer(None, tmp_path, max_epochs=1).fit(Module(model), loader())
    with pytest.raises(lk.LayerkeepError, match="lacks the Keeper's state"):
        make_trainer(keeper).fit(Module(model), loader(), ckpt_path=tmp_path / "epoch=0.ckpt")


def test_an_old_checkpoint_never_takes_back_a_task(tmp_path):
    model, keeper = after_old_task("fisher")
    make_trainer(keeper, tmp_path, max_epochs=1).fit(Module(model), loader())
    keeper.consolidate(loader(), name="second")
    make_trainer(keeper).test(Module(model), loader(), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    with pytest.raises(lk.LayerkeepError, match="before 'second' was consolidated"):
        make_trainer(keeper).fit(Module(model), loader(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert keeper.tasks == ("task 1", "second")


def test_an_error_in_training_leaves_the_keeper_detached():
    model, keeper = after_old_task("fisher")
    with pytest.raises(RuntimeError, match="dtype"):
        make_trainer(keeper).fit(Module(model), loader(dtype=torch.float32))
    assert keeper.penalty().requires_grad  # refused while attached


def test_several_optimizers_are_refused():
    model, keeper = after_old_task("fisher")
    module = ManualModule(model, lambda module: [cases.adam(module), cases.adam(module)])
    with pytest.raises(lk.LayerkeepError, match=r"one optimizer.*penalty\(\)"):
        make_trainer(keeper).fit(module, loader())


class AtSecondEpoch(lightning.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.action(trainer, module)


def restore_a_checkpoint(trainer, _module):
    """As the tuners do after their trial steps."""
    path = f"{trainer.default_root_dir}/trial.ckpt"
    trainer.save_checkpoint(path)
    trainer._checkpoint_connector.restore(path)
    trainer.fit_loop.restarting = False


INTERRUPTIONS = {
    "a search for the rate": LearningRateFinder(num_training_steps=3, update_attr=False).lr_find,
    "a restored checkpoint": restore_a_checkpoint,
    "a new optimizer": lambda trainer, _module: trainer.strategy.setup_optimizers(trainer),
}


@pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")
@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_the_steps_after_an_interruption_are_protected(interruption, tmp_path):
    model = cases.Network().double()
    keeper, before = lk.Keeper(model, importance="l2", strength=1e6), weights(model)
    keeper.consolidate()
    trainer = make_trainer(keeper, default_root_dir=tmp_path)
    trainer.callbacks.append(AtSecondEpoch(INTERRUPTIONS[interruption]))
    trainer.fit(Module(model), loader())
    assert trainer.global_step >= 2 * EPOCH
    assert 0 < (weights(model) - before).abs().max() < 1e-4


@pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("kind", [WeightAveraging, EMAWeightAveraging])
def test_training_ends_on_the_average_in_either_order_of_the_callbacks(kind, place):
    model, keeper = after_old_task("kronecker")
    trainer, averaging = make_trainer(keeper), kind()
    trainer.callbacks.insert(place, averaging)
    trainer.fit(Module(model), loader())
    assert torch.equal(weights(model), weights(averaging._average_model))


def test_the_checkpoint_of_a_run_that_is_stopped_is_that_of_an_unbroken_one(tmp_path):
    class Stop(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                raise RuntimeError("stopped")

    model, keeper = after_old_task("kronecker")
    trainer = make_trainer(keeper, tmp_path)
    trainer.callbacks += [Stop(), OnExceptionCheckpoint(tmp_path)]
    with pytest.raises(RuntimeError, match="stopped"):
        trainer.fit(Module(model), loader())
    stopped, unbroken = (torch.load(tmp_path / f"{name}.ckpt") for name in ("on_exception", "epoch=1"))
    torch.testing.assert_close(stopped["state_dict"], unbroken["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(stopped["callbacks"]["layerkeep"], unbroken["callbacks"]["layerkeep"])


@pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")
def test_the_kl_term_joins_the_gradient_inside_the_closure():
    (model, keeper), (expected, other) = (after_old_task("kronecker", probes=8) for _ in range(2))
    make_trainer(keeper, max_epochs=1).fit(Module(model), loader())
    optimizer = cases.adam(expected)
    with other.attach(optimizer):
        cases.train(expected, optimizer, cases.batches(2, EPOCH))
    torch.testing.assert_close(weights(model), weights(expected))
