"""A folder of recordings as a source of batches. Subfolders are the labels."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hookline._console import first_line, progress
from hookline._extras import import_extra
from hookline.data.folders import Folder
from hookline.data.source import Later
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs
from hookline.models.batch import Batch
from hookline.models.loaded import LoadedModel

_AUDIO_FILE = re.compile(r"\.(aiff?|au|caf|flac|mp3|oga|ogg|opus|wav)", re.IGNORECASE)
# For a model that states no length of its own, as Whisper does.
_CLIP_SECONDS = 30


class _Clip(NamedTuple):
    """One sequence: the part of a recording from `start` to `stop`, counted at the file's rate."""

    file: Path
    start: int
    stop: int
    samples: int
    """At the model's rate."""
    frames: int
    """The model's positions that hold sound."""


class AudioSource:
    """A `Source` of recordings. All are checked at the start, and preprocessed batch by batch."""

    is_whole = True

    def __init__(
        self, model: LoadedModel, places: list[str], description: str, options: dict[str, Any]
    ) -> None:
        self._model, self._rate = model, model.processor.sampling_rate
        self.description, self.options = description, options
        # Whisper pads every clip to this many samples.
        self._padded: int | None = getattr(model.processor, "n_samples", None)
        folder = Folder(places, _AUDIO_FILE, "recordings")

        limit = options["tokens"]
        self._clips = clips = sorted(self._draw(folder.shuffled(), limit or math.inf))
        self.samples, self.rows = len(clips), sum(clip.frames for clip in clips)
        self.exhausted = limit is not None and self.rows < limit

        files = sorted({clip.file for clip in clips})
        self.items = [str(file) for file in files]
        self._numbers = {file: number for number, file in enumerate(files)}
        self.labels, self._targets = folder.labels(files)
        self.fingerprint = folder.fingerprint(files, model.processor.to_json_string())
        self._batches = list(self._group())
        if options["whole_documents"] and (long := {clip.file for clip in clips if clip.start}):
            message = (
                f"Recordings longer than one clip: {len(long):,}, such as {min(long)}. Each needs "
                "several sequences, and so gives several rows."
            )
            warnings.warn(message, HooklineWarning, stacklevel=3)

    def _draw(self, files: list[Path], wanted: float) -> Iterator[_Clip]:
        """Clips until they have `wanted` frames. The last is cut to fit, unless it is pooled."""
        with progress("Checking recordings", len(files)) as advance:
            for file in files:
                for clip in self._cut(file):
                    fits = clip.frames <= wanted or self.options["whole_documents"]
                    yield clip if fits else clip._replace(frames=int(wanted))
                    if (wanted := wanted - clip.frames) <= 0:
                        return
                advance(1)

    def _cut(self, file: Path) -> Iterator[_Clip]:
        length, rate = _measure(file)
        step = (self._padded or _CLIP_SECONDS * self._rate) * rate // self._rate
        for start in range(0, max(length, 1), step):
            stop = min(start + step, length)
            samples = -((start - stop) * self._rate // rate)  # Resampling rounds up.
            if (frames := self._frames(samples)) > 0:
                yield _Clip(file, start, stop, samples, frames)
            elif not start:
                raise InputError(
                    f"{file} lasts {length / rate:.3f} seconds, which is less than one frame of "
                    f"{self._model.name}. Replace or remove the file."
                )

    def _frames(self, samples: int) -> int:
        """How many positions the model makes of so many samples, by its own reckoning."""
        module, processor = self._model.module, self._model.processor
        count = getattr(module, "_get_feat_extract_output_lengths", None)
        if count is None or not (self._padded or module.main_input_name == "input_values"):
            raise InputError(
                f"Hookline cannot tell which positions of {self._model.name} hold sound, as it can "
                "for Whisper and wav2vec 2.0. Pass the model and your own batches to "
                "hookline.collect."
            )
        steps = math.ceil(samples / processor.hop_length) if self._padded else samples
        return int(count(torch.tensor(steps)))

    def _group(self) -> Iterator[list[int]]:
        """Only clips of one length share a batch: padding would change what wav2vec 2.0 hears."""
        lengths = [self._padded or clip.samples for clip in self._clips]
        order = sorted(range(self.samples), key=lambda number: -lengths[number])
        for length, alike in groupby(order, key=lengths.__getitem__):
            numbers = list(alike)
            size = self.options["batch_size"] or self.options["batch_tokens"] // self._frames(
                length
            )
            size = max(size, 1)
            yield from (numbers[start : start + size] for start in range(0, len(numbers), size))

    def later(self, multiple: int) -> Iterator[list[Later]]:
        return iter(())

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Batch:
        clips = [self._clips[sequence] for sequence in self._batches[number]]
        documents = torch.tensor([self._numbers[clip.file] for clip in clips])
        positions = torch.arange(self._frames(self._padded or clips[0].samples))
        mask = positions < torch.tensor([self._frames(clip.samples) for clip in clips])[:, None]
        past = mask & (positions >= torch.tensor([clip.frames for clip in clips])[:, None])
        sound = inputs.sound_input(self._model, [_read(clip, self._rate) for clip in clips])
        return Batch(
            kwargs=inputs.arguments(self._model, sound),
            documents=documents,
            mask=mask,
            exclude={"past_limit": past} if past.any() else {},
            sequences=torch.tensor(self._batches[number]),
            targets=None if self._targets is None else self._targets[documents],
        )


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "soundfile", "Reading audio")
    try:
        with soundfile.SoundFile(file) as sound:
            yield sound
    except (soundfile.SoundFileError, OSError, ValueError) as error:
        raise InputError(
            f"Cannot read the recording {file}: {first_line(error)}. Replace or remove the file."
        ) from error


def _measure(file: Path) -> tuple[int, int]:
    """Its length and rate. It is decoded, since an MP3 file's header may only guess the length."""
    with _opened(file) as sound:
        length = 0
        while len(block := sound.read(1 << 20, dtype="float32")):
            if not np.isfinite(block).all():
                raise ValueError("it holds NaN or infinite values")
            length += len(block)
        return length, sound.samplerate


def _read(clip: _Clip, rate: int) -> np.ndarray:
    """The mean of the clip's channels, at `rate` samples a second."""
    from scipy import signal

    with _opened(clip.file) as sound:
        # An MP3 decoder is wrong for a moment after a seek, so start a second early.
        early = min(clip.start, sound.samplerate)
        sound.seek(clip.start - early)
        channels = sound.read(early + clip.stop - clip.start, dtype="float32", always_2d=True)
        return signal.resample_poly(channels[early:].mean(1), rate, sound.samplerate)
