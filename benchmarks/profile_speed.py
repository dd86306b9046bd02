"""Time a full profile against the paper's recipe, and against PyHessian, hessian-eigenthings and curvlinops.

    export OMP_NUM_THREADS=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184
    python benchmarks/profile_speed.py resnet18 IMAGENET.parquet --peers all
    python benchmarks/profile_speed.py tiny --batches 1

Without a file of images, the weights and the images are random, and nothing is downloaded.

layerkeep runs with its defaults. Each peer gets, for each batch and with hindsight, the cheapest
setting that brings every layer within 1% of the reference; the search is not timed. The row
"layerkeep, tuned" gets the same hindsight. Times are the process's CPU time on one thread, or the
time that passes on an accelerator. The MALLOC settings make glibc keep freed memory, for all
alike: on a virtual machine, page faults otherwise make the times erratic.
"""

import argparse
import json
import math
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from profile_cases import build, imagenet_batch, machine, random_batch
from scipy.sparse.linalg import LinearOperator, eigsh

import layerkeep as lk
from layerkeep.layers import find_layers

SIZES = {"resnet18": (32, 32), "vit": (4, 70), "tiny": (4, 16)}
PEERS = ("PyHessian", "hessian-eigenthings", "curvlinops")
ALLOWED_ERROR = 0.01


def clock(device):
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


def with_paper_recipe(model, batch, steps):
    """Power steps by stock double backward. The layer's graph is recorded once, which favours it."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(F.cross_entropy(model(batch[0]), batch[1]), parameters, create_graph=True)
    product = [torch.randn_like(parameter) for parameter in parameters]
    for _ in range(steps):
        length = torch.nn.utils.get_total_norm(product)
        vector = [part / length for part in product]
        product = torch.autograd.grad(gradients, parameters, vector, retain_graph=True)
    return sum((one * other).sum() for one, other in zip(vector, product, strict=True)).item()


def select(model, layer):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in layer.parameters)


def reference_eigenvalue(model, batch, layer):
    """ARPACK on stock double backward from a random start: nothing of layerkeep's solver is in it."""
    select(model, layer)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = F.cross_entropy(model(batch[0]), batch[1])
    gradient = torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, parameters, create_graph=True)]
    )

    def multiply(vector):
        direction = torch.from_numpy(vector).to(gradient)
        parts = torch.autograd.grad(gradient, parameters, direction, retain_graph=True)
        return torch.cat([part.flatten() for part in parts]).cpu().numpy()

    operator = LinearOperator((len(gradient),) * 2, multiply, dtype="float32")
    start = torch.randn(len(gradient), generator=torch.Generator().manual_seed(1)).numpy()
    return float(eigsh(operator, k=1, which="LA", ncv=8, tol=1e-3, v0=start, return_eigenvectors=False)[0])


def attempt(solve, model, batch, layers, reference, allowed_error=ALLOWED_ERROR):
    """Seconds and the largest error, or None as soon as a layer misses."""
    seconds = worst = 0.0
    for layer in list(layers):
        select(model, layer)
        torch.manual_seed(0)
        start = clock(batch[0].device)
        value = solve(model, batch)
        seconds += clock(batch[0].device) - start
        worst = max(worst, abs(value / reference[layer.name] - 1))
        if worst > allowed_error:
            layers.insert(0, layers.pop(layers.index(layer)))  # the next setting tries it first
            return None
    return {"seconds": seconds, "error": worst, "setting": solve.keywords}


def first_success(ladder, model, batch, layers, reference):
    results = (attempt(solve, model, batch, layers, reference) for solve in ladder)
    return next(filter(None, results), None)


def fastest(results):
    return min(filter(None, results), key=lambda result: result["seconds"], default=None)


def best_attempts(problem, peers):
    from profile_peers import CURVLINOPS_BY_TOLERANCE, PYHESSIAN, curvlinops_ladder, eigenthings_ladder

    found = {"PyHessian": first_success(PYHESSIAN, *problem)}
    if peers == "pyhessian":
        return found
    exact = first_success(eigenthings_ladder("autograd"), *problem)
    # The other ladders run Lanczos too, so they start near the steps that this one needed.
    steps = exact["setting"]["steps"] if exact else 0
    differences = first_success(eigenthings_ladder("finite_difference", steps)[:2], *problem)
    found["hessian-eigenthings"] = fastest([exact, differences])
    found["curvlinops"] = first_success(curvlinops_ladder(steps - 2), *problem)
    # Letting ARPACK stop by layer is tried only where curvlinops is within reach of the fastest.
    if not found["curvlinops"] or found["curvlinops"]["seconds"] < 2 * fastest(found.values())["seconds"]:
        found["curvlinops"] = fastest([found["curvlinops"], first_success(CURVLINOPS_BY_TOLERANCE, *problem)])
    return found


def run_layerkeep(model, batch, layers, reference, **setting):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(name in layer.parameters for layer in layers))
    start = clock(batch[0].device)
    found = lk.profile(model, [batch], **setting).eigenvalues
    seconds = clock(batch[0].device) - start
    error = max(abs(found[name] / value - 1) for name, value in reference.items())
    return {"seconds": seconds, "error": error, "setting": setting or "defaults"}


def measure(options, model, batch, layers):
    reference = {layer.name: reference_eigenvalue(model, batch, layer) for layer in layers}
    problem = model, batch, layers[::-1], reference
    before = run_layerkeep(*problem)
    results = best_attempts(problem, options.peers) if options.peers else {}
    recipe = partial(with_paper_recipe, steps=15)
    results["paper's recipe"] = attempt(recipe, *problem, allowed_error=math.inf)
    # Timed on both sides of the others, in case the machine's speed drifts.
    after = run_layerkeep(*problem)
    results = {"layerkeep": after | {"seconds": (before["seconds"] + after["seconds"]) / 2}} | results
    if options.peers:
        tuned = (run_layerkeep(*problem, tolerance=tolerance) for tolerance in (0.2, 0.1, 0.05, 0.02))
        results["layerkeep, tuned"] = next((run for run in tuned if run["error"] <= ALLOWED_ERROR), None)
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=SIZES)
    parser.add_argument("images", type=Path, nargs="?", help="a Parquet file of ImageNet images and labels")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--pixels", type=int)
    parser.add_argument("--peers", choices=["all", "pyhessian"], help="also time other libraries, on the CPU")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--log", type=Path, help="keeps finished batches, so that a stopped run goes on")
    options = parser.parse_args()
    if options.peers and options.device.type != "cpu":
        parser.error("the peers are timed only on the CPU")
    samples, pixels = options.samples or SIZES[options.case][0], options.pixels or SIZES[options.case][1]
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using backward")  # PyHessian's
    torch.backends.cudnn.allow_tf32 = False  # float32 for all alike
    model = build(options.case, pretrained=options.images is not None).to(options.device)
    layers = find_layers(model)
    inputs = "photos" if options.images else "random weights and images"
    print(f"{options.case}, {inputs}, {samples} of {pixels} px; on {options.device}; {machine()}")

    log = json.loads(options.log.read_text()) if options.log and options.log.exists() else {}
    runs = []
    for index in range(options.batches):
        key = f"{options.case} {samples} {pixels} {options.peers} {options.images} {options.device} {index}"
        if key not in log:
            read = partial(imagenet_batch, options.images) if options.images else random_batch
            batch = tuple(part.to(options.device) for part in read(index * samples, samples, pixels))
            log[key] = measure(options, model, batch, layers)
            if options.log:
                options.log.write_text(json.dumps(log, indent=1))
        runs.append(log[key])
        for name, result in log[key].items():
            text = (
                "{seconds:6.2f} s  error {error:.3%}  {setting}".format(**result) if result else "missed 1%"
            )
            print(f"batch {index}  {name:20} {text}", flush=True)

    print("Time over layerkeep's, geometric mean:")
    for run in runs:
        run["fastest peer"] = fastest(map(run.get, PEERS))
    for name in list(runs[0])[1:]:
        ratios = [run[name]["seconds"] / run["layerkeep"]["seconds"] for run in runs if run[name]]
        if ratios:
            print(f"  {name:20} {geometric_mean(ratios):.2f} ({len(ratios)} batches)")


if __name__ == "__main__":
    main()
