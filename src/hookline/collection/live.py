"""`stream`: a model's rows, computed a buffer at a time as training needs them."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline import models
from hookline._arguments import optional_whole_number, whole_number
from hookline._console import first_few, format_bytes
from hookline._display import one_line
from hookline._files import PathLike, as_path
from hookline.collection.comparing import Sketch, weights_hash
from hookline.collection.job import fill_store
from hookline.collection.layout import Layout
from hookline.collection.pretrained import job_for, tasks_of
from hookline.collection.runner import Runner
from hookline.data.corpus import Corpus
from hookline.data.data import open_corpus
from hookline.data.mixing import sources_of
from hookline.data.parts import choose_part
from hookline.data.sharing import Sharing
from hookline.data.text import TextSource
from hookline.data.windows import Place, Window, Windows
from hookline.errors import HooklineWarning, InputError
from hookline.hooks import expand_sites
from hookline.memory import available_memory
from hookline.models import cpu, inputs
from hookline.parallel import Communicator, explain_out_of_memory, get_global_communicator
from hookline.store import Store, open_store
from hookline.store.codecs import DTypeLike, storage_dtype
from hookline.store.shard import DIGEST_MODULUS

_BUFFER_ROWS, _BUFFER_BYTES = 1 << 18, 2 << 30
_FIRST_ROWS = 512
# Not the device's own size, since a store's fingerprint counts its batches, and a coder records it.
_HELD_OUT_BATCH_TOKENS = 1024
_REMEDY = "Lower buffer (--buffer) or batch_tokens (--batch-tokens), or use --model-dtype bf16."


def stream(
    model: "models.AnyModel",
    data: Any = None,
    *,
    sites: str | Sequence[str] | None = None,
    tokens: int | None = None,
    buffer: int | None = None,
    held_out: int | None = None,
    dtype: DTypeLike = "fp16",
    keep_first: bool = False,
    keep_special: bool = False,
    context: int | None = None,
    batch_tokens: int | None = None,
    text_column: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    model_dtype: DTypeLike = None,
    tokenizer: Any = None,
    roles: str | Sequence[str] | None = None,
    pack: bool = False,
    mix: Sequence[float] | Mapping[str, float] | None = None,
    encoding: str | None = None,
    token_dtype: str | None = None,
    tower: str | None = None,
    trust_remote_code: bool = False,
    device_map: Any = None,
) -> "Stream":
    """Rows to train any coder on, in place of a store. Collective under `torchrun`.

    Args:
        tokens: How many rows to train on. By default the data is read once first, to count them.
        buffer: How many rows are shuffled together, over all ranks. By default 262,144, or as
            many as fit in 2 GiB.
        held_out: How many rows, from the first documents, are kept for evaluation beside `tokens`.
            The default suits `tokens`, and is at most 250,000.
        dtype: What the buffer holds rows in. The other arguments are those of `collect_from`.
    """
    comm = get_global_communicator()
    with comm.agree():
        tokens, buffer = (
            optional_whole_number("tokens", tokens),
            optional_whole_number("buffer", buffer),
        )
        held_out = None if held_out is None else whole_number("held_out", held_out, least=0)
        if (kept_as := storage_dtype(dtype)) == "int8":
            raise InputError("A stream's buffer cannot be int8. Choose fp16, bf16 or fp32.")
        loaded = models.as_loaded(
            model,
            device=device,
            revision=revision,
            dtype=model_dtype,
            tokenizer=tokenizer,
            tower=tower,
            trust_remote_code=trust_remote_code,
            device_map=device_map,
        )
        loaded, pool = choose_part(loaded, data, sites, None)
        if loaded.kind != "text" or pool:
            raise InputError(
                f"A stream has a row for each token of a text, and {loaded.name} gives "
                f"{'one for each document' if pool else f'rows of {loaded.kind}'}. Collect those "
                "into a store, with `hookline collect`."
            )
        names = expand_sites(loaded.module, sites or loaded.default_site())
        corpus = open_corpus(
            loaded,
            data,
            Sharing(comm),
            context=context,
            batch_tokens=batch_tokens,
            keep_first=keep_first,
            keep_special=keep_special,
            roles=roles,
            pack=pack,
            mix=mix,
            text_column=text_column,
            encoding=encoding,
            token_dtype=token_dtype,
        )
    assert isinstance(corpus, Corpus)
    comm.check_same((names, tokens, buffer, held_out, corpus.options), "options for the stream")
    rereads = not any(map(_is_used_up, [data] if mix is None else sources_of(data)))
    windows = Windows(corpus, tokens, held_out, rereads=rereads)
    if tokens and windows.rows < tokens:
        warnings.warn(
            f"The data has only {windows.rows:,} of the {tokens:,} tokens asked for, beside those "
            "that are held out. Training is planned for those.",
            HooklineWarning,
            stacklevel=2,
        )
    return Stream(windows, names, buffer, kept_as, comm)


def _is_used_up(data: Any) -> bool:
    """Whether reading `data` leaves nothing to read again."""
    parts = data.values() if isinstance(data, Mapping) else [data]
    return any(isinstance(part, Iterator) for part in parts)


def _data_changed(row: int, cause: Exception | None = None) -> InputError:
    return InputError(
        f"The data has changed since this run began, at or before row {row:,}. Restore it, or "
        "train afresh with overwrite=True (--overwrite). Data that is shuffled as it is read needs "
        "a seed." + (f" Reading from the saved place gave: {cause}" if cause else "")
    )


class Buffer(NamedTuple):
    """One window's rows. Rank r has those from `starts[r]` to `starts[r + 1]`, for each site."""

    rows: dict[str, Tensor]
    starts: np.ndarray
    checksum: str
    following: Place


class Stream:
    """What `stream` returns. Give it to a training call, and its `held_out()` to evaluation.

    Its length is the number of rows to train on, and `buffer` the number shuffled together.
    """

    def __init__(
        self,
        windows: Windows,
        sites: list[str],
        buffer: int | None,
        dtype: str | None,
        comm: Communicator,
    ) -> None:
        self.model, self.sites = windows.corpus.model, sites
        self._windows, self._dtype, self._comm = windows, dtype, comm
        self._batch_tokens = windows.corpus.options["batch_tokens"]
        self._filled: tuple[tuple[int, int], Buffer] | None = None
        self._first = windows.take(Place(), min(_FIRST_ROWS, windows.rows_kept), _FIRST_ROWS)
        with comm.agree(patient=True):
            rows = self._first_rows()
            self._no_rows = {site: one[:0].clone() for site, one in rows.items()}
            self._row_bytes = sum(one[0].nbytes for one in rows.values())
            self._weights = weights_hash(self.model.module, None)
            self._held_out = None
            if entries := windows.held_out:
                given = (entry for entry in entries)
                self._held_out = TextSource(
                    windows.corpus, given, whole=True, batch_tokens=_HELD_OUT_BATCH_TOKENS
                )
        comm.check_same((self._weights, windows.checksum), "models or data")
        # A power of two, so that the usual sizes of a batch divide it.
        fitting = 1 << (max(1, _BUFFER_BYTES // self._row_bytes).bit_length() - 1)
        self.buffer = buffer or min(_BUFFER_ROWS, fitting)
        with comm.agree():
            self._check_room()

    def __len__(self) -> int:
        return self._windows.rows

    def __repr__(self) -> str:
        return one_line(
            "Stream",
            f"rows={len(self):,}",
            f"buffer={self.buffer:,}",
            f"sites=[{first_few(self.sites, 12)}]",
            model=self.model.name,
        )

    def __fspath__(self) -> str:
        """Whatever reads a store asks for its path, and so gives this remedy."""
        raise InputError(
            "Only training reads a stream. Here, give the store of its held-out documents: "
            "stream.held_out()."
        )

    def held_out(self, out: PathLike | None = None, *, overwrite: bool = False) -> Store:
        """A store of the documents that training leaves out, for evaluation and reports.

        With `out` it is written there, by all ranks together. Without, this process writes it to
        a temporary folder.
        """
        if out is None:
            return self._temporary
        return self._write_held_out(out, self._comm, overwrite)

    @cached_property
    def _temporary(self) -> Store:
        folder = tempfile.mkdtemp(prefix="hookline-held-out-")
        try:
            store = self._write_held_out(folder, Communicator.alone(), False)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        # A column or a loader may outlive its store, but each refers to the store's watch.
        weakref.finalize(store._folder.watch, shutil.rmtree, folder, ignore_errors=True)
        return store

    def _write_held_out(self, out: PathLike, comm: Communicator, overwrite: bool) -> Store:
        if self._held_out is None:
            raise InputError("This stream holds nothing out. Make it with held_out above 0.")
        source, mark = self._held_out, {"live_held_out": self._held_out.rows}
        job = job_for(self.model, source, self.sites, self._dtype, self._weights, more_options=mark)
        job.overwrite = overwrite
        with explain_out_of_memory("collecting", _REMEDY), cpu.tuned(self.model.module):
            fill_store(as_path(out), job, comm)
        return open_store(out)

    # The rest is for training.

    def _identity(self) -> dict[str, Any]:
        """What decides the rows and their order, besides rounding."""
        unused = ("batch_tokens", "tokens", "names")
        options = {n: v for n, v in self._windows.corpus.options.items() if n not in unused and v}
        options["context"] = self._windows.context
        facts = {"weights": self._weights, "data": self._windows.checksum}
        return facts | {"tokens": len(self), "buffer": self.buffer, **options, **self.model.options}

    def _held_out_fingerprint(self) -> str | None:
        """That of the store, which need not be written yet."""
        if (source := self._held_out) is None:
            return None
        total = source.rows + sum(task.digest for task in tasks_of(source))
        return f"{total % DIGEST_MODULUS:016x}"

    def _first_rows(self) -> dict[str, Tensor]:
        return self._run(self._first, range(len(self._first.batches)))

    def _sketch(self) -> Sketch:
        return Sketch.of(self.model.module, self._first_rows())

    def _fill(self, place: Place, first_row: int, rows: int, seen: str | None = None) -> Buffer:
        """The `rows` rows from `place`, which is row `first_row`. Collective.

        Each rank runs consecutive batches, so the rows have one order at any number of ranks.
        `seen` is the checksum that these tokens had before the run was stopped.
        """
        if self._filled is None or self._filled[0] != (first_row, rows):
            self._empty()
            try:
                window = self._windows.take(place, rows, self._batch_tokens)
            except InputError as error:
                # These records were read once, so the saved place must now lie inside another.
                raise (_data_changed(first_row, error) if seen else error) from None
            if seen not in (None, window.checksum):
                raise _data_changed(first_row)
            ranks = self._comm.get_size()
            self._comm.check_same((window.checksum, window.rows), "data")
            work = np.array([len(batch) * len(batch[0].ids) for batch in window.batches])
            owners = (np.cumsum(work) - work / 2) * ranks // max(work.sum(), 1)
            edges, rank = np.searchsorted(owners, np.arange(ranks + 1)), self._comm.get_rank()
            with self._comm.agree(patient=True):
                own = self._run(window, range(edges[rank], edges[rank + 1]))
            starts = np.cumsum([0, *window.rows])[edges]
            self._filled = (first_row, rows), Buffer(own, starts, window.checksum, window.following)
        return self._filled[1]

    def _empty(self) -> None:
        """Free the rows, whoever still refers to their buffer."""
        if self._filled is not None:
            self._filled[1].rows.clear()
        self._filled = None

    def _run(self, window: Window, batches: range) -> dict[str, Tensor]:
        module, device = self.model.module, self.model.device
        runner = Runner(module, self.sites, example=inputs.example(self.model))
        total, done, layout = sum(window.rows[number] for number in batches), 0, Layout("tokens")
        rows: dict[str, Tensor] = {}
        with (
            explain_out_of_memory("running the model", _REMEDY),
            torch.inference_mode(False),
            torch.autocast(device.type, enabled=False),
            cpu.tuned(module),
            runner.hooked(),
        ):
            for number in batches:
                batch = self._windows.batch(window, number)
                piece = layout.piece(number, 0, batch, runner.run(batch))
                for site in self.sites:
                    values = piece.columns[site]
                    if site not in rows:
                        rows[site] = self._room_for(site, values, total)
                    rows[site][done : done + piece.rows] = values
                done += piece.rows
        for site, values in rows.items():
            if not all(bound.isfinite() for bound in values.aminmax()):
                raise InputError(
                    f"{site!r} gives NaN, infinity or a value too large for {values.dtype}. If "
                    "fp16 overflows, keep the rows in bf16 (--dtype bf16), and run the model in "
                    "that too (--model-dtype bf16)."
                )
        # A rank has no batch if there are fewer of them than ranks.
        return rows or dict(self._no_rows)

    def _room_for(self, site: str, values: Tensor, rows: int) -> Tensor:
        if not values.is_floating_point():
            raise InputError(
                f"{site!r} gives {values.dtype}, not activations. Choose another site."
            )
        dtype = getattr(torch, self._dtype) if self._dtype else values.dtype
        return torch.empty(rows, *values.shape[1:], dtype=dtype, device=self.model.device)

    def _share_bytes(self) -> int:
        """The most that the buffer takes on a rank: an even share, and one batch more."""
        rows = min(self.buffer, len(self))
        return min(rows, rows // self._comm.get_size() + self._batch_tokens) * self._row_bytes

    def _check_room(self) -> None:
        device = self.model.device
        sharing = len(self._comm.ranks_on_this_host()) if device.type == "cpu" else 1
        if (needed := self._share_bytes()) > (free := available_memory(device) // sharing):
            raise InputError(
                f"A buffer of {self.buffer:,} rows needs {format_bytes(needed)} on {device}, which "
                f"has {format_bytes(free)} free. Give a smaller buffer (--buffer), or fewer sites."
            )
