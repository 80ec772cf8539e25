"""Comparing a back end with plain dense arithmetic on one device, and timing it."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hookline.kernels.interface import Adam, ByLatent, Code, Kernels, Weight

# Differences count as a share of the largest correct value. Float32 sums in another order stay far
# below the first limit. The second leaves room for a choice of latents made in bfloat16.
_ROUNDING = 1e-4
_NEAR_TIE = 0.02
_COMPARED_ROWS = 256
_TIMED_STEPS = 5


class Sizes(NamedTuple):
    rows: int
    width: int
    latents: int
    k: int


class Problem:
    """A random batch and dictionary, with an empty row, a tie, and a latent that always fires."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.inputs = self._random(sizes.rows, sizes.width)
        self.errors = self._random(sizes.rows, sizes.width)
        self.weight = normalize(self._random(sizes.latents, sizes.width))
        self.bias = self._random(sizes.latents).abs_().mul_(-0.1).sub_(0.1)
        self.weight[2], self.bias[2] = self.weight[1], self.bias[1]
        self.inputs += 4 * self.weight[0]
        self.inputs[1] = 0
        self.adam = Adam(self.bias.new_tensor(0.1), self.bias.new_tensor(1e-3), 0.8, 0.9)

    def _random(self, *shape: int) -> Tensor:
        options = {"dtype": torch.float32, "device": self.device, "generator": self._generator}
        return torch.randn(shape, **options)  # type: ignore[call-overload]

    def in_training(self) -> Weight:
        """A copy of the weight with moments far from zero, where Adam magnifies no rounding."""
        return Weight(self.weight.clone(), self.weight.flip(0), self.weight.square().add_(1))


def disagreements(kernels: Kernels, problem: Problem) -> list[str]:
    """The operations whose results are not those of dense float64 arithmetic."""
    with kernels.taking_cores():
        return list(dict.fromkeys(name for name, right in _compare(kernels, problem) if not right))


def _compare(kernels: Kernels, problem: Problem) -> Iterator[tuple[str, bool]]:
    """Every operation gets correct arguments, so that a fault shows only where it is."""
    inputs, errors = problem.inputs[:_COMPARED_ROWS], problem.errors[:_COMPARED_ROWS]
    weight, adam, (_, _, n_latents, k) = problem.weight, problem.adam, problem.sizes
    pre = (inputs.double() @ weight.double().T + problem.bias).relu_()
    values, indices = pre.topk(k)
    code = Code(indices, values.float(), n_latents)
    dense, used = code.to_dense().double(), code.values > 0

    yield "select", _selects_well(kernels.select(inputs, weight, problem.bias, k), pre, code)
    yield "decode", _close(kernels.decode(code, weight), dense @ weight.double())
    slopes = (errors.double() @ weight.double().T).gather(1, indices) * used
    yield "slopes", _close(kernels.slopes(code, errors, weight), slopes)

    # PyTorch may have been told to multiply float32 in low precision.
    left, middle, right = inputs, weight[:k].T.contiguous(), weight[:k]
    product = left.double() @ middle.double() @ right.double()
    yield "multiply", _close(kernels.multiply(left, middle, right), product, _NEAR_TIE)

    places = indices.masked_fill(~used, n_latents).flatten().argsort(stable=True)
    starts = torch.nn.functional.pad(dense.count_nonzero(0).cumsum(0), (1, 0))
    slots, found, count = ByLatent(starts, places), kernels.by_latent(code), int(starts[-1])
    yield "by_latent", torch.equal(found.starts, starts)
    yield "by_latent", torch.equal(found.places[:count], places[:count])
    yield "totals", _close(kernels.totals(slots, code.values), dense.sum(0))

    gradient = (dense.T @ errors.double()).float()
    for unit_norm in (False, True):
        updated = problem.in_training()
        kernels.update(updated, slots, code.values, errors, adam, unit_norm=unit_norm)
        expected = _adam_step(problem.in_training(), gradient, adam, unit_norm)
        yield "update", all(map(_close, updated, expected))


def _selects_well(found: Code, pre: Tensor, best: Code) -> bool:
    """A near-tie may go either way, but a value must be its latent's own, and listed once."""
    in_range = 0 <= found.indices.min() <= found.indices.max() < best.n_latents
    if found.indices.shape != best.indices.shape or not in_range:
        return False
    dense, ranked = found.to_dense(), found.values.sort(descending=True).values
    return _close(dense, pre * (dense != 0)) and _close(ranked, best.values, _NEAR_TIE)


def _adam_step(weight: Weight, gradient: Tensor, adam: Adam, unit_norm: bool) -> Weight:
    value, first, second = weight
    if unit_norm:
        gradient = gradient - (gradient * value).sum(1, keepdim=True) * value
    first = adam.beta1 * first + (1 - adam.beta1) * gradient
    second = adam.beta2 * second + (1 - adam.beta2) * gradient.square()
    value = value - adam.rate * first / (second.sqrt() + adam.epsilon)
    return Weight(normalize(value) if unit_norm else value, first, second)


def _close(found: Tensor, expected: Tensor, share: float = _ROUNDING) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= share * expected.abs().max())


def milliseconds(kernels: Kernels, problem: Problem) -> float:
    """The best time of the operations that one training step calls, after one untimed round."""
    inputs, errors, adam = problem.inputs, problem.errors, problem.adam
    weight, times = problem.in_training(), []
    with kernels.taking_cores():
        for _ in range(1 + _TIMED_STEPS):
            started = _clock(problem.device)
            code = kernels.select(inputs, problem.weight, problem.bias, problem.sizes.k)
            kernels.decode(code, problem.weight)
            slopes, slots = kernels.slopes(code, errors, problem.weight), kernels.by_latent(code)
            kernels.totals(slots, slopes)
            kernels.update(weight, slots, slopes, inputs, adam)
            kernels.update(weight, slots, code.values, errors, adam, unit_norm=True)
            times.append(_clock(problem.device) - started)
    return 1000 * min(times[1:])


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
