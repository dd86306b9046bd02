"""Profiles of the paper's backbones, pretrained and at initialisation.

    OMP_NUM_THREADS=1 python benchmarks/profile_backbones.py DATA OUT [CASE...]

DATA holds imagenet_sample/sample.parquet, text5/ag_news/train.csv.gz and cifar100/. Each case is
written to OUT/CASE.json and skipped if that exists. The peak memory is the process's so far.
"""

import argparse
import json
import resource
import time
from dataclasses import replace
from pathlib import Path

import torch
import torchvision

import layerkeep as lk
from layerkeep.data.examples import read_examples
from layerkeep.models.sources import open_model

IMAGES, TEXTS = "imagenet_sample/sample.parquet", "text5/ag_news/train.csv.gz"

# name: model, data, options of the profile
CASES = {
    "small-cnn-untrained": ("small-cnn", "cifar100", {"samples": 64, "batches": 5}),
    "resnet18": ("timm/resnet18.a1_in1k", IMAGES, {"samples": 8}),
    "resnet18-untrained": ("timm/resnet18.a1_in1k", IMAGES, {"samples": 4}),
    "resnet50": ("timm/resnet50.a1_in1k", IMAGES, {"samples": 8}),
    "resnet50-untrained": ("timm/resnet50.a1_in1k", IMAGES, {"samples": 2}),
    "bert-base": ("google-bert/bert-base-uncased", TEXTS, {"samples": 4}),
    "vit-base": ("google/vit-base-patch16-224", IMAGES, {"samples": 2}),
}


def measure(case, folder, samples):
    source, data, options = CASES[case]
    examples = read_examples(str(folder / data) if "/" in data else data, folder)
    subject = open_model(source, examples, max_length=32)
    if case.startswith("resnet") and case.endswith("untrained"):
        # timm starts each residual branch at zero; torchvision's is the customary initialisation.
        torch.manual_seed(0)
        subject = replace(subject, model=torchvision.models.get_model(case.partition("-")[0]))
    start = time.process_time()
    profile = lk.profile(
        subject.model, subject.batches(), **options | ({"samples": samples} if samples else {})
    )
    costs = {
        "seconds": time.process_time() - start,
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    print(f"{case}: {costs}\n{profile}\n", flush=True)
    return profile.to_dict() | costs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--samples", type=int, help="in place of each case's own number")
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    for case in options.cases or CASES:
        file = options.out / f"{case}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(case, options.data, options.samples), indent=1))


if __name__ == "__main__":
    main()
