"""Each latent's strongest rows and its histogram, kept up to date batch by batch."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from hookline.feed.permutation import scramble
from hookline.parallel import Communicator

BINS = 40
BEFORE, AFTER = 16, 8  # In text, the rows around an example whose activations are kept.
_NO_TICKET = np.iinfo(np.int64).max


class Picks(NamedTuple):
    """Some rows for each latent, the strongest first. A place without one has row -1."""

    rows: ndarray  # (latents, places)
    windows: ndarray  # (latents, places, window): the latent's activation on the rows around

    @classmethod
    def empty(cls, latents: int, places: int, window: int) -> "Picks":
        return cls(np.full((latents, places), -1), np.zeros((latents, places, window), np.float32))

    @property
    def values(self) -> ndarray:
        return _centre(self.windows)

    def pooled(self, comm: Communicator) -> "Picks":
        """Every rank's picks, where at most one rank has filled each place."""
        # An empty place has row -1 and zeros, and no activation here is negative.
        return Picks(*(_reduced(comm, field, "max") for field in self))


class Search:
    """The top rows and the histogram of each chosen latent, over the batches added so far.

    `fired` counts for all `total` latents. The other arrays have an entry for each of `chosen`, and
    `index` maps a latent's number to that entry, or to -1.
    """

    def __init__(
        self, chosen: ndarray, total: int, top: int, size: int, before: int, after: int
    ) -> None:
        self.before, window = before, before + 1 + after
        self.index = np.full(total, -1)
        self.index[chosen] = np.arange(len(chosen))
        self.fired = np.zeros(total, np.int64)
        self.top = Picks.empty(len(chosen), top, window)
        self.bins = _Bins(len(chosen), window)
        # A batch's activations are written here, so that an example's window is a plain slice.
        # Only those cells are cleared afterwards, so the cost follows the activations' number.
        self.sheet = np.zeros((len(chosen), size + window - 1), np.float32)
        self.windows = sliding_window_view(self.sheet, window, axis=1)

    def add(self, rows: ndarray, latents: ndarray, values: ndarray, start: int, stop: int) -> None:
        """Add a batch's activations. Those outside rows `start` to `stop` only fill windows."""
        inside = (rows >= start) & (rows < stop)
        self.fired += np.bincount(latents[inside], minlength=len(self.fired))
        latents = self.index[latents]
        chosen = latents >= 0
        cells = latents[chosen], rows[chosen] - start + self.before
        self.sheet[cells] = values[chosen]
        rows, latents, values = (field[inside & chosen] for field in (rows, latents, values))

        # Strictly larger, since a later row loses a tie.
        new = values > self.top.values[:, -1][latents]
        self._merge_top(latents[new], rows[new], values[new], start)
        new = self.bins.count(latents, rows, values)
        self.bins.offer(latents[new], rows[new], self.windows[latents[new], rows[new] - start])
        self.sheet[cells] = 0

    def combine(self, comm: Communicator) -> None:
        """End a search in which each rank added other rows. Collective.

        Afterwards every rank has the counts of the whole search, but holds only those of its picks
        that came from its own rows: `Picks.pooled` joins them. The windows, which are most of the
        bytes, thus travel once, however many ranks there are.
        """
        if comm.get_size() == 1:
            return
        _reduced(comm, self.fired, "sum")
        self.bins.combine(comm)
        latents, places = self.top.rows.shape
        rows, values = (
            np.hstack(list(comm.all_gather(torch.from_numpy(field.copy())[None]).numpy()))
            for field in (self.top.rows, self.top.values)
        )
        owners, sources = np.divmod(np.lexsort((rows, -values))[:, :places], places)
        mine = (owners == comm.get_rank()).nonzero()
        kept = Picks.empty(latents, places, self.top.windows.shape[2])
        for target, source in zip(kept, self.top, strict=True):
            target[mine] = source[mine[0], sources[mine]]
        self.top = kept

    def _merge_top(self, latents: ndarray, rows: ndarray, values: ndarray, start: int) -> None:
        """Rank these activations together with their latents' top rows, and keep the best."""
        touched, places = np.unique(latents), self.top.rows.shape[1]
        held = len(touched) * places
        latents = np.concatenate([touched.repeat(places), latents])
        rows = np.concatenate([self.top.rows[touched].ravel(), rows])
        values = np.concatenate([self.top.values[touched].ravel(), values])
        order = np.lexsort((rows, -values, latents))
        best = order[np.searchsorted(latents[order], touched)[:, None] + np.arange(places)]
        windows = self.top.windows[touched]
        old, new = best < held, best >= held
        windows[old] = windows.reshape(held, windows.shape[2])[best[old]]
        windows[new] = self.windows[latents[best[new]], rows[best[new]] - start]
        self.top.rows[touched], self.top.windows[touched] = rows[best], windows


class _Bins:
    """Each latent's histogram, and one random row from each of its bins.

    Every row has a fixed random number, its ticket, and a bin keeps the row with the lowest. So
    the draw does not depend on how the rows are batched.

    A latent's range is not known until the end, so its bins double in width whenever it outgrows
    them. Pairs of bins merge exactly, and the result is that of a pass that knew the range.
    """

    def __init__(self, latents: int, window: int) -> None:
        self.peaks = np.full(latents, np.finfo(np.float32).tiny)
        self.exponents = _exponents(self.peaks)
        self.counts = np.zeros((latents, BINS), np.int64)
        self.tickets = np.full((latents, BINS), _NO_TICKET)
        self.picks = Picks.empty(latents, BINS, window)

    def count(self, latents: ndarray, rows: ndarray, values: ndarray) -> ndarray:
        """Count activations, and mark those that now hold their bin's lowest ticket."""
        np.maximum.at(self.peaks, latents, values)
        self._widen()
        cells = self._cells(latents, values)
        np.add.at(self.counts.ravel(), cells, 1)
        return self._draw(cells, rows)

    def offer(self, latents: ndarray, rows: ndarray, windows: ndarray) -> None:
        """Keep each of these rows that holds its bin's lowest ticket."""
        cells = self._cells(latents, _centre(windows))
        won = self._draw(cells, rows)
        places = np.divmod(cells[won], BINS)
        self.picks.rows[places], self.picks.windows[places] = rows[won], windows[won]

    def combine(self, comm: Communicator) -> None:
        """Take every rank's bins to one width, add their counts, and drop the picks that lose."""
        _reduced(comm, self.peaks, "max")
        self._widen()
        _reduced(comm, self.counts, "sum")
        own = self.tickets.copy()
        lost = own != _reduced(comm, self.tickets, "min")
        self.picks.rows[lost], self.picks.windows[lost] = -1, 0

    def _cells(self, latents: ndarray, values: ndarray) -> ndarray:
        return latents * BINS + np.ldexp(values, -self.exponents[latents]).astype(np.int64)

    def _draw(self, cells: ndarray, rows: ndarray) -> ndarray:
        drawn = tickets(rows)
        np.minimum.at(self.tickets.ravel(), cells, drawn)
        return self.tickets.ravel()[cells] == drawn

    def _widen(self) -> None:
        """Rebuild the bins of each latent whose peak has outgrown them."""
        needed = _exponents(self.peaks)
        grown = np.flatnonzero(needed > self.exponents)
        which, bins = np.nonzero(self.counts[grown])
        latents = grown[which]
        counts, rows, windows = (held[latents, bins] for held in (self.counts, *self.picks))
        self.exponents = needed
        self.counts[grown], self.tickets[grown] = 0, _NO_TICKET
        self.picks.rows[grown], self.picks.windows[grown] = -1, 0
        np.add.at(self.counts.ravel(), self._cells(latents, _centre(windows)), counts)
        self.offer(latents, rows, windows)

    def sample(self, bands: int) -> Picks:
        """Split each latent's range of filled bins into equal bands, and draw a row from each."""
        used = self.counts > 0
        first, stop = used.argmax(1)[:, None], BINS - used[:, ::-1].argmax(1)[:, None]
        band_of = (np.arange(BINS) - first) * bands // (stop - first)
        drawn = Picks.empty(len(used), bands, self.picks.windows.shape[2])
        for place, band in enumerate(reversed(range(bands))):
            held = np.where(band_of == band, self.tickets, _NO_TICKET)
            latents = np.flatnonzero(held.min(1) != _NO_TICKET)
            for target, source in zip(drawn, self.picks, strict=True):
                target[latents, place] = source[latents, held.argmin(1)[latents]]
        return drawn


def tickets(rows: ndarray) -> ndarray:
    """A random number for each row, the same on every call."""
    return scramble(rows, key=1)


def _reduced(comm: Communicator, array: ndarray, op: Literal["sum", "max", "min"]) -> ndarray:
    """Combine every rank's `array`, in place."""
    return comm.all_reduce(torch.from_numpy(array), op).numpy()


def _exponents(peaks: ndarray) -> ndarray:
    """The smallest e for which `BINS` bins of width 2**e reach beyond each peak."""
    return np.frexp(peaks.astype(np.float64) / BINS)[1]


def _centre(windows: ndarray) -> ndarray:
    """The activation on the example's own row. Outside text, a window holds nothing else."""
    return windows[..., BEFORE if windows.shape[-1] > 1 else 0]
