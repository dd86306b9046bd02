"""Time a full profile against PyHessian, hessian-eigenthings, curvlinops and the paper's recipe.

    OMP_NUM_THREADS=1 python benchmarks/profile_speed.py resnet18 IMAGENET.parquet

layerkeep runs with its defaults. Each peer gets, for each batch and with hindsight, the cheapest
setting that brings every layer within 1% of the reference; the search is not timed. Times are the
process's CPU time on one thread.
"""

import argparse
import json
import math
import time
import warnings
from pathlib import Path
from statistics import geometric_mean

import torch
from profile_cases import build, imagenet_batch, machine
from profile_peers import LADDERS, PAPER_RECIPE
from scipy.sparse.linalg import LinearOperator, eigsh

import layerkeep as lk
from layerkeep.layers import find_layers

SIZES = {"resnet18": (16, 64), "vit": (4, 70)}
ALLOWED_ERROR = 0.01


def select(model, layer):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in layer.parameters)


def reference_eigenvalue(model, batch, layer):
    """ARPACK on stock double backward from a random start: nothing of layerkeep's solver is in it."""
    select(model, layer)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
    gradient = torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, parameters, create_graph=True)]
    )

    def multiply(vector):
        parts = torch.autograd.grad(gradient, parameters, torch.from_numpy(vector), retain_graph=True)
        return torch.cat([part.flatten() for part in parts]).numpy()

    operator = LinearOperator((len(gradient),) * 2, multiply, dtype="float32")
    start = torch.randn(len(gradient), generator=torch.Generator().manual_seed(1)).numpy()
    return float(eigsh(operator, k=1, which="LA", ncv=8, tol=1e-3, v0=start, return_eigenvectors=False)[0])


def attempt(solve, model, batch, layers, reference, allowed_error=ALLOWED_ERROR, time_limit=math.inf):
    """Seconds and the largest error, or None as soon as a layer misses or the time is up."""
    seconds = worst = 0.0
    for layer in list(layers):
        select(model, layer)
        torch.manual_seed(0)
        start = time.process_time()
        value = solve(model, batch)
        seconds += time.process_time() - start
        worst = max(worst, abs(value / reference[layer.name] - 1))
        if worst > allowed_error:
            layers.insert(0, layers.pop(layers.index(layer)))  # the next setting tries it first
            return None
        if seconds > time_limit:
            return None
    return {"seconds": seconds, "error": worst, "setting": solve.keywords}


def first_success(ladder, model, batch, layers, reference, time_limit=math.inf):
    search_ends = time.process_time() + time_limit
    for solve in ladder:
        result = attempt(solve, model, batch, layers, reference, time_limit=time_limit)
        if result or time.process_time() > search_ends:
            return result
    return None


def best_attempts(model, batch, layers, reference):
    """A peer's further ladders are tried only while they could still make it the fastest peer."""
    best = {
        peer: first_success(ladders[0], model, batch, layers, reference) for peer, ladders in LADDERS.items()
    }
    for peer, ladders in LADDERS.items():
        for ladder in ladders[1:]:
            fastest = min((result["seconds"] for result in best.values() if result), default=math.inf)
            if best[peer] is None or best[peer]["seconds"] < 2 * fastest:
                best[peer] = first_success(ladder, model, batch, layers, reference, fastest) or best[peer]
    return best


def measure(model, batch, layers):
    reference = {layer.name: reference_eigenvalue(model, batch, layer) for layer in layers}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(name in layer.parameters for layer in layers))

    start = time.process_time()
    found = lk.profile(model, [batch]).eigenvalues
    seconds = time.process_time() - start
    error = max(abs(found[name] / value - 1) for name, value in reference.items())
    results = {"layerkeep": {"seconds": seconds, "error": error, "setting": "defaults"}}
    order = layers[::-1]
    results |= best_attempts(model, batch, order, reference)
    results["paper's recipe"] = attempt(PAPER_RECIPE, model, batch, order, reference, allowed_error=math.inf)
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=SIZES)
    parser.add_argument("images", type=Path, help="a Parquet file of ImageNet images and labels")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--pixels", type=int)
    parser.add_argument("--log", type=Path, help="keeps finished batches, so that a stopped run goes on")
    options = parser.parse_args()
    samples, pixels = options.samples or SIZES[options.case][0], options.pixels or SIZES[options.case][1]
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using backward")  # PyHessian's
    model = build(options.case)
    layers = find_layers(model)
    print(f"{options.case}, {samples} samples of {pixels} px; {machine()}")

    log = json.loads(options.log.read_text()) if options.log and options.log.exists() else {}
    runs = []
    for index in range(options.batches):
        key = f"{options.case} {samples} {pixels} {index}"
        if key not in log:
            log[key] = measure(
                model, imagenet_batch(options.images, index * samples, samples, pixels), layers
            )
            if options.log:
                options.log.write_text(json.dumps(log, indent=1))
        runs.append(log[key])
        for name, result in log[key].items():
            text = (
                "{seconds:6.1f} s  error {error:.3%}  {setting}".format(**result) if result else "missed 1%"
            )
            print(f"batch {index}  {name:20} {text}", flush=True)

    print("Time over layerkeep's, geometric mean:")
    for run in runs:
        run["fastest peer"] = min(
            filter(None, map(run.get, LADDERS)), key=lambda r: r["seconds"], default=None
        )
    for name in list(runs[0])[1:]:
        ratios = [run[name]["seconds"] / run["layerkeep"]["seconds"] for run in runs if run[name]]
        if ratios:
            print(f"  {name:20} {geometric_mean(ratios):.2f} ({len(ratios)} batches)")


if __name__ == "__main__":
    main()
