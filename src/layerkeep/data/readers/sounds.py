"""Speech, from audio files, a folder of them, or a table that holds or lists them."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.signal import resample_poly

from layerkeep.data.examples import Examples
from layerkeep.data.readers import sources
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.shards import shards_of
from layerkeep.system.errors import LayerkeepError, explaining
from layerkeep.system.extras import library

AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".opus", ".mp3")
_COLUMNS = ("audio", "audio_path", "audio_filepath", "wav", "speech")
_MOST_SECONDS = 30
_REMEDY = "Give a folder of WAV, FLAC, Ogg or MP3 files, or a table with the column audio."


@dataclass(frozen=True)
class Sound:
    content: Path | bytes
    place: str

    def at_rate(self, rate: int) -> NDArray[np.float32]:
        """Its first half minute, in one channel."""
        soundfile = library("soundfile", "audio")
        file = io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content
        with (
            explaining(
                (RuntimeError, OSError), f"Could not read the audio at {self.place}", "Repair or remove it."
            ),
            soundfile.SoundFile(file) as sound,
        ):
            wave, own_rate = sound.read(_MOST_SECONDS * sound.samplerate, always_2d=True), sound.samplerate
        if not len(wave):
            raise LayerkeepError(f"The audio at {self.place} is empty. Remove it.")
        return np.asarray(resample_poly(wave.mean(1), rate, own_rate), np.float32)


def read_sounds(source: str, input_column: Sequence[str] | None = None) -> Examples:
    """Each is decoded only when it is drawn."""
    path = sources.local_path(source)
    with sources.explained(source):
        files = sorted(path.rglob("*")) if path.is_dir() else [path] * path.exists()
        files = [
            each for each in files if each.suffix.lower() in AUDIO_ENDINGS and not each.name.startswith(".")
        ]
        sounds = [Sound(file, str(file)) for file in files] or list(_in_tables(source, input_column))
    return sources.not_empty(Examples("audio", sounds, places=[each.place for each in sounds]), source)


def _in_tables(source: str, input_column: Sequence[str] | None) -> Iterator[Sound]:
    columns = Columns(input_column, kind="image", preferred_inputs=_COLUMNS)  # files, as images are
    for table in shards_of(source, columns, _REMEDY):
        for number, (cell,) in table.rows(columns.choose(table.columns, table.name)[0][:1]):
            place = f"{table.name}, row {number}"
            yield Sound(_content(cell, table.folder or Path(), place), place)


def _content(cell: Any, folder: Path, place: str) -> Path | bytes:
    cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    if isinstance(cell, str) and cell.strip().lower().endswith(AUDIO_ENDINGS):
        return folder / cell.strip()
    if not isinstance(cell, bytes):
        raise LayerkeepError(f"{place} holds no audio. {_REMEDY} Name another column with --input-column.")
    return cell
