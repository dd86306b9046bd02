"""What `Keeper(model)` costs in time and state. Times are one thread's CPU time, as ratios in one run."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from diagonal_costs import attach_timed
from sequences import after_first_task
from torch import nn

import layerkeep as lk

STEPS_A_ROUND = 8  # one whole interval between Kronecker updates
WARM_STEPS = 32  # a task's first steps are updated more often


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, loss_of: Callable) -> Callable[[list], None]:
    def run(batches: list) -> None:
        for batch in batches:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()

    return run


def overhead(
    model: nn.Module, keeper: lk.Keeper, loss_of: Callable, batches: list, warm: tuple, rounds: int
) -> None:
    for name, build in (
        ("SGD with momentum", lambda parameters: torch.optim.SGD(parameters, 0.001, momentum=0.9)),
        ("AdamW", lambda parameters: torch.optim.AdamW(parameters, 1e-4)),
    ):
        optimizer = build(model.parameters())
        protected, hooks = stepper(model, optimizer, loss_of), attach_timed(keeper, optimizer)
        protected([warm] * WARM_STEPS)
        shares = []
        for _ in range(rounds):
            hooks.clear()
            whole = seconds(partial(protected, batches))
            # Against the rest of the same steps, which is far less noisy than against other steps.
            shares.append(sum(hooks) / (whole - sum(hooks)))
        keeper._step.detach()
        print(f"  attach under {name}: {statistics.median(shares):+.1%} a step", flush=True)


def medium_cnn() -> None:
    print("MediumCNN, batch 64")
    experiment = after_first_task("cifar100-keeper", {})
    epoch = list(experiment.batches(experiment.stream.tasks[1].train))

    def loss_of(model: nn.Module, batch: tuple) -> torch.Tensor:
        return F.cross_entropy(model(batch[0], experiment.stream.heads(1)), batch[1])

    plain_model = copy.deepcopy(experiment.model)
    plain = stepper(plain_model, torch.optim.SGD(plain_model.parameters(), 0.001, momentum=0.9), loss_of)
    train_data = experiment.batches(experiment.stream.tasks[1].train)
    ratios = [
        seconds(lambda: experiment.consolidate(task)) / seconds(lambda: plain(train_data))  # noqa: B023
        for task in range(9)
    ]
    print(f"  a consolidation: {statistics.median(ratios):.2f} epochs of a task")
    print("  with nine tasks consolidated:")
    overhead(experiment.model, experiment.keeper, loss_of, epoch[:STEPS_A_ROUND], epoch[0], rounds=25)


def resnet18() -> None:
    import torchvision

    print("ResNet-18, 224 px, batch 16")
    model = torchvision.models.resnet18()
    batch = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    warm = batch[0][:2, :, :32, :32], batch[1][:2]

    def loss_of(net: nn.Module, data: tuple) -> torch.Tensor:
        return F.cross_entropy(net(data[0]), data[1])

    for importance, steps in (("kronecker", STEPS_A_ROUND), ("fisher", 2)):
        print(f" {importance}")
        keeper = lk.Keeper(model, importance=importance)
        keeper.consolidate([batch])
        overhead(model, keeper, loss_of, [batch] * steps, warm, rounds=1)
        keeper.close()


def pretrained(recipe: str) -> None:
    """The steps of task 2 as the recipe takes them. In so short a task, most updates are the early ones."""
    print(recipe)
    experiment = after_first_task(recipe, {})
    weights, keeper = copy.deepcopy(experiment.model.state_dict()), experiment.keeper
    consolidation = seconds(lambda: experiment.consolidate(0))
    protected = seconds(lambda: experiment.train(1))
    experiment.model.load_state_dict(weights)
    experiment.keeper = None
    plain = seconds(lambda: experiment.train(1))
    keeper.close()
    print(f"  protected training: {protected / plain:.2f} times the plain")
    print(f"  a consolidation: {consolidation / plain:.2f} times a task's plain training", flush=True)


def state_sizes() -> None:
    import torchvision
    import transformers

    bert = transformers.BertForSequenceClassification(transformers.BertConfig())
    for name, model, inputs in (
        ("ResNet-50", torchvision.models.resnet50(), torch.randn(2, 3, 64, 64)),
        ("BERT-base", bert, torch.randint(1000, (2, 16))),
    ):
        keeper = lk.Keeper(model)
        keeper.consolidate([inputs], likelihood="categorical")
        size = sum(tensor.nbytes for tensor in keeper.state_dict().values())
        size /= sum(weight.nbytes for weight in model.parameters())
        print(
            f"{name}: state of {size:.2f} times the weights",
            flush=True,
        )


def main() -> None:
    parts = {"medium-cnn": medium_cnn, "resnet18": resnet18, "state": state_sizes}
    parts |= {name: partial(pretrained, f"{name}-keeper") for name in ("pacs", "text")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    torch.set_num_threads(1)
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
