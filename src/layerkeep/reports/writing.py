"""A folder's report as report.html, with each figure and table also as files in report/."""

import base64
import io
import json
import warnings
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from layerkeep.apps.classifier.folder.manifest import MANIFEST
from layerkeep.apps.research.runs.run_folder import RunFolder
from layerkeep.apps.research.sweeps.folder import SweepFolder
from layerkeep.apps.research.sweeps.summary import Summary
from layerkeep.profiling.folder import ProfileFolder
from layerkeep.reports.model_page import model_page
from layerkeep.reports.page import Gallery, Page, Part, Picture, Table
from layerkeep.reports.profile_page import profile_page
from layerkeep.reports.run_page import run_page
from layerkeep.reports.sweep_page import sweep_page
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.files import atomic_write
from layerkeep.system.user_text import file_name, printable

_OUR_MARK = b'<meta name="generator" content="layerkeep">'
_WRITTEN = ".written.json"


def page_of(folder: Path) -> Page:
    """It takes no lock, so a run or a sweep may still be under way."""
    if (sweep := SweepFolder(folder)).exists:
        plan = sweep.plan()
        return sweep_page(Summary(plan, sweep.records(plan)))
    if RunFolder(folder).exists:
        return run_page(folder)
    if (folder / MANIFEST).is_file():
        return model_page(folder)
    if ProfileFolder(folder).exists:
        return profile_page(folder)
    cause = f"{folder} holds nothing to report on" if folder.is_dir() else f"There is no folder {folder}"
    raise LayerkeepError(f"{cause}. Give a folder that `run`, `sweep`, `learn` or `profile --out` made.")


def write_report(page: Page, folder: Path) -> list[Path]:
    """The page's path, then those of the files. It replaces an earlier report, and nothing else."""
    html, exports = folder / "report.html", folder / "report"
    files: dict[str, bytes] = {}
    chapters = [
        {"title": chapter.title, "parts": [_exported(part, chapter.title, files) for part in chapter.parts]}
        for chapter in page.chapters
    ]
    try:
        earlier = _written_earlier(exports)
        if path := next(_not_ours(html, [exports / name for name in files if name not in earlier]), None):
            raise LayerkeepError(
                f"{path} is not from layerkeep and would be lost. Move it, or use `layerkeep report --out`."
            )
        exports.mkdir(parents=True, exist_ok=True)
        # Listed before they are written, so that a report cut short can be written again.
        _write(exports / _WRITTEN, json.dumps(sorted({*earlier, *files})).encode())
        for name, content in files.items():
            _write(exports / name, content)
        _write(html, _template().render(page=page, chapters=chapters).encode())
        for name in earlier - files.keys():
            (exports / name).unlink(missing_ok=True)
        _write(exports / _WRITTEN, json.dumps(sorted(files)).encode())
    except OSError as error:
        raise LayerkeepError(
            f"Cannot write the report to {folder} ({error.strerror}). Use `layerkeep report --out`."
        ) from error
    return [html, *(exports / name for name in files)]


def require_replaceable(html: Path) -> None:
    """For `write_page`, and before the work that the page is about."""
    if not html.parent.is_dir():
        raise LayerkeepError(f"There is no folder {html.parent} for {html.name}. Create it first.")
    if html.is_dir() or any(_not_ours(html, [])):
        raise LayerkeepError(f"{html} is not a page from layerkeep and would be lost. Give another name.")


def write_page(page: Page, html: Path) -> None:
    """The page alone, without the files of its figures and tables."""
    chapters = [
        {"title": chapter.title, "parts": [_exported(part, "", {}) | {"files": []} for part in chapter.parts]}
        for chapter in page.chapters
    ]
    try:
        _write(html, _template().render(page=page, chapters=chapters).encode())
    except OSError as error:
        raise LayerkeepError(f"Cannot write {html} ({error.strerror}). Choose another place.") from error


def _exported(part: Part, chapter: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Add the part's files, and give what the template needs of it."""
    if isinstance(part, Gallery):
        return {"thumbnails": part.thumbnails, "title": part.title, "note": part.note, "files": []}
    if isinstance(part, Table):
        contents = {"csv": part.csv().encode(), "tex": part.latex().encode()}
        shown: dict[str, Any] = {"table": part}
    else:
        contents = _drawn(part)
        shown = {"png": base64.b64encode(contents["png"]).decode()}
    stem = wanted = file_name(f"{file_name(chapter, 40)} {part.title}")
    number = 1
    while any(f"{stem}.{ending}" in files for ending in contents):
        number += 1
        stem = f"{wanted}-{number}"
    names = [f"{stem}.{ending}" for ending in contents]
    files |= dict(zip(names, contents.values(), strict=True))
    return shown | {"title": part.title, "note": part.note, "files": names}


def _drawn(picture: Picture) -> dict[str, bytes]:
    # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42, "text.usetex": False}):
        warnings.filterwarnings("ignore", message="Glyph .* missing|constrained_layout not applied")
        figure, png, pdf = picture.draw(), io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=130)
        figure.set_layout_engine("none")  # the layout stands, and finding it takes half of the time
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def _written_earlier(exports: Path) -> set[str]:
    try:
        listed = json.loads((exports / _WRITTEN).read_bytes())
        return {path.name for path in exports.iterdir() if path.name in listed}
    except (OSError, ValueError, TypeError):
        return set()


def _not_ours(html: Path, new_files: list[Path]) -> Iterator[Path]:
    if html.exists() and _OUR_MARK not in html.read_bytes():
        yield html
    yield from (path for path in new_files if path.exists())


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value, keep="\n"),
    )
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
