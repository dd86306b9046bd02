"""The time and memory of `layerkeep learn` on PACS photos with ResNet-18, as a user runs it."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from own_sequences import RESNET, read_images, write_images


def photos(count: int, domain: int, folder: Path) -> Path:
    """Of all classes in turn. A class that runs out repeats its images."""
    groups = read_images(
        Path(os.environ["LAYERKEEP_DATA"]) / "pacs", "train", "image", "label", domain=domain
    )
    shares = [len(range(number, count, len(groups))) for number in range(len(groups))]
    drawn = {
        label: list(itertools.islice(itertools.cycle(images), share))
        for (label, images), share in zip(groups.items(), shares, strict=True)
    }
    return write_images(drawn, folder)


def learn(label: str, folder: Path, data: Path) -> None:
    command = [sys.executable, "-m", "layerkeep", "learn", folder, data, "--model", RESNET, "--device", "cpu"]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read())
    print(f"{label}: {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, nargs="+", default=[150, 1500], help="In the second update.")
    counts = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        learn("a first update of 150 photos", scratch / "first", photos(150, 0, scratch / "january"))
        for count in counts:
            folder = shutil.copytree(scratch / "first", scratch / f"model-{count}")
            learn(f"a second update of {count}", folder, photos(count, 1, scratch / f"february-{count}"))


if __name__ == "__main__":
    main()
