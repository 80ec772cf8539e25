"""`python -m tests.kernels.compile_triton` compiles the Triton kernels, with no GPU.

It goes through a step's calls on tensors without data, compiles each launch for each card, and
prints a JSON list of [kernel, compute capability, bytes of machine code, bytes of shared memory].
"""

import json
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hookline.kernels import triton_backend
from hookline.kernels.interface import Adam, ByLatent, Weight

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64"}
SCALARS = {int: "i32", float: "fp32", type(None): "constexpr"}
# Width, latents and slots: the usual blocks, and the largest.
SHAPES = [(768, 24_576, 32), (triton_backend.WIDEST, 524_288, 256)]


def launches(width, latents, slots):
    kernels = triton_backend.TritonKernels()
    with torch.device("meta"), mock.patch.object(triton_backend, "_launch") as launch:
        rows, weight = torch.empty(64, width), Weight.of(torch.empty(latents, width))
        code = kernels.select(rows, weight.value, torch.empty(latents), slots)
        kernels.decode(code, weight.value)
        listed = ByLatent(torch.empty(latents + 1).long(), code.indices.flatten())
        kernels.totals(listed, code.values)
        adam = Adam(torch.empty(()), torch.empty(()), 0.9, 0.999)
        for unit_norm in (False, True):
            kernels.update(weight, listed, code.values, rows, adam, unit_norm=unit_norm)
    return launch.call_args_list


def compiled(launch, capability):
    (kernel, _, arguments), sizes = launch.args, dict(launch.kwargs)
    options = {"num_warps": sizes.pop("num_warps")}
    signature, aligned = {}, {}
    for place, (name, argument) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if isinstance(argument, torch.Tensor):
            signature[name], aligned[place,] = POINTERS[argument.dtype], [["tt.divisibility", 16]]
        else:
            signature[name] = SCALARS[type(argument)]
        if argument is None:
            sizes[name] = None
    source = ASTSource(kernel, signature | dict.fromkeys(sizes, "constexpr"), sizes, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


if __name__ == "__main__":
    found = []
    for launch in (launch for shape in SHAPES for launch in launches(*shape)):
        for capability in (80, 90):
            kernel = compiled(launch, capability)
            found.append([kernel.name, capability, len(kernel.kernel), kernel.metadata.shared])
    print(json.dumps(found))
