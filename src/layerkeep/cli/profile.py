"""`layerkeep profile`"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import layerkeep as lk
from layerkeep.cli.notices import only_results_on_stdout, stderr
from layerkeep.cli.options import DataDir, Device, JsonFlag
from layerkeep.cli.output import print_json, stdout
from layerkeep.system.errors import LayerkeepError, explaining
from layerkeep.system.files import atomic_write

_PICTURE_ENDINGS = (".png", ".svg", ".pdf")

_inputs = partial(typer.Option, rich_help_panel="Model and data")
_more = partial(typer.Option, rich_help_panel="Further measurements")
_solver = partial(typer.Option, rich_help_panel="Solver")


def profile(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub name, a folder, file.py:function, small-cnn, medium-cnn or mlp."
        ),
    ],
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="An image folder, a table, an .npz file or the name of a data set."
        ),
    ],
    layers: Annotated[str, typer.Option(metavar="NAME", help="module, block or stage.")] = "block",
    samples: Annotated[int, typer.Option(help="Samples in each calibration batch.")] = 32,
    batches: Annotated[int, typer.Option(help="Calibration batches; several show the spread.")] = 3,
    seed: Annotated[int, typer.Option(help="Fixes the samples and any random weights.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save it as DIR/profile.json, for `layerkeep report`.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the profile: .png, .svg or .pdf.")
    ] = None,
    plot_coupling: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a heat map of ρ.")] = None,
    weights: Annotated[Path | None, _inputs(metavar="FILE", help="Load this safetensors state dict.")] = None,
    untrained: Annotated[bool, _inputs("--untrained", help="Profile the model at initialisation.")] = False,
    input_column: Annotated[
        list[str] | None, _inputs(metavar="NAME", help="The inputs' column or array.")
    ] = None,
    label_column: Annotated[str | None, _inputs(metavar="NAME", help="The labels' column or array.")] = None,
    max_length: Annotated[int, _inputs(min=2, help="Cut texts to this many tokens.")] = 128,
    likelihood: Annotated[str | None, _inputs(metavar="NAME", help="Where it cannot be inferred.")] = None,
    top: Annotated[int | None, _more(metavar="K", help="Each layer's K largest eigenvalues.")] = None,
    coupling: Annotated[str | None, _more(metavar="PAIRS", help="ρ and κ_eff: adjacent or all.")] = None,
    proxies: Annotated[bool, _more("--proxies", help="Trace over width, and the mean Fisher.")] = False,
    compare: Annotated[
        list[str] | None,
        _more(
            metavar="OTHER",
            help="Set beside another MODEL, a .safetensors file, a saved .json profile or 'untrained'. "
            "May be repeated.",
        ),
    ] = None,
    update: Annotated[
        str | None,
        _more(metavar="OTHER", help="Explain the forgetting of this later MODEL or .safetensors file."),
    ] = None,
    method: Annotated[str, _solver(metavar="NAME", help="lanczos, or the paper's power.")] = "lanczos",
    tolerance: Annotated[float, _solver(help="The relative residual to stop at.")] = 0.01,
    max_steps: Annotated[int | None, _solver(help="Default: 100 for lanczos, 15 for power.")] = None,
    memory_gib: Annotated[float, _solver(help="The limit for recorded graphs.")] = 4.0,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Measure how fragile each layer of a model is, and advise on a schedule."""
    from layerkeep.data.readers.sources import read_examples
    from layerkeep.models.sources import ModelWithData, open_model, with_matched_classes
    from layerkeep.profiling.folder import ProfileFolder
    from layerkeep.system.devices import choose_device

    def load(source: str, weights: Path | None = None, untrained: bool = False) -> ModelWithData:
        opened = open_model(
            source, examples, weights=weights, untrained=untrained, max_length=max_length, seed=seed
        )
        is_unmatched = ".py:" in source and examples.class_names and not untrained
        return with_matched_classes(opened, examples) if is_unmatched else opened

    def open_other(other: str) -> ModelWithData:
        if other == "untrained":
            return load(model, untrained=True)
        return load(model, weights=Path(other)) if other.endswith(".safetensors") else load(other)

    def measure(opened: ModelWithData, **extras: Any) -> "lk.Profile":
        solver: dict[str, Any] = {"method": method, "tolerance": tolerance, "max_steps": max_steps}
        return lk.profile(
            opened.model.to(place), opened.batches(), batches=batches, **shared, **solver, **extras
        )

    # All that can be checked cheaply comes before the measurement, which may take long.
    for picture in filter(None, (plot, plot_coupling)):
        _check_picture(picture)
    if out and out.exists() and (not out.is_dir() or any(out.glob("[!.]*"))):
        raise LayerkeepError(f"{out} is in use. Give --out a new or empty folder.")
    place = choose_device(device)
    saved = {other: _saved_eigenvalues(Path(other)) for other in compare or [] if other.endswith(".json")}
    coupling = coupling or ("all" if plot_coupling else None)
    shared: dict[str, Any] = {"layers": layers, "samples": samples, "seed": seed}
    shared |= {"likelihood": likelihood, "memory_gib": memory_gib}

    results: dict[str, lk.Comparison | lk.UpdateAnalysis] = {}
    with only_results_on_stdout():
        examples = read_examples(data, data_dir, input_column, label_column)
        opened = load(model, weights=weights, untrained=untrained)
        if examples.several_labels and opened.labels is not None:
            raise LayerkeepError(examples.label_problem)
        others = {other: open_other(other) for other in compare or [] if other not in saved}
        updated = open_other(update).model if update else None
        opened.model.to(place)
        opened.check_fit()
        with stderr.status("Measuring"):
            analysis = None
            if updated is not None:
                analysis = lk.analyze_update(
                    opened.model, updated, opened.batches(), coupling=coupling is not None, **shared
                )
            found = measure(opened, top=top, coupling=coupling, proxies=proxies)
            if compare:
                beside = {
                    name: saved[name] if name in saved else measure(others.pop(name))
                    for name in dict.fromkeys(compare)
                }
                results["comparison"] = lk.compare_profiles({"this": found, **beside})
            if analysis:
                results["update"] = analysis

    document = found.to_dict() | {key: result.to_dict() for key, result in results.items()}
    if as_json:
        print_json(document)
    else:
        stdout.print("\n\n".join(map(str, [*results.values(), found])), soft_wrap=True)
    if out:
        ProfileFolder(out).save(document)
    _draw(found, plot, plot_coupling)


def _saved_eigenvalues(file: Path) -> dict[str, float]:
    try:
        eigenvalues = json.loads(file.read_text(encoding="utf-8"))["eigenvalues"]
        return {name: float(value) for name, value in eigenvalues.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LayerkeepError(
            f"Could not read a profile from {file} ({error!r}). Give the output of layerkeep profile --json."
        ) from error


def _check_picture(file: Path) -> None:
    if file.suffix not in _PICTURE_ENDINGS:
        raise LayerkeepError(f"Cannot draw {file}. End its name in one of: {', '.join(_PICTURE_ENDINGS)}.")
    if not file.parent.is_dir():
        raise LayerkeepError(f"There is no folder {file.parent} for {file.name}. Create it first.")


def _draw(found: "lk.Profile", profile_file: Path | None, coupling_file: Path | None) -> None:
    if not (profile_file or coupling_file):
        return
    from layerkeep.reports import plot_coupling, plot_profile

    for file, plot in ((profile_file, plot_profile), (coupling_file, plot_coupling)):
        if file:
            failure = explaining((OSError,), f"Could not write {file}", "Choose another place.")
            with failure, atomic_write(file) as temporary:
                plot(found).savefig(temporary, format=file.suffix[1:], dpi=150)
