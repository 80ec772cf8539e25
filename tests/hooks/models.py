"""Small models with the habits that make hooks record wrong values."""

import threading

import torch
from torch import nn


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear1 = nn.Linear(4, 6)
        self.relu = nn.ReLU()
        self.linear2 = nn.Linear(6, 5)
        self.linear3 = nn.Linear(5, 2)

    def forward(self, x):
        return self.linear3(self.linear2(self.relu(self.linear1(x))))


class Lambda(nn.Module):
    """`function(self, *args, **kwargs)` as a module with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def runs_twice():
    return Lambda(
        lambda m, x: m.shared(m.middle(m.shared(x))), shared=nn.Linear(4, 4), middle=nn.Tanh()
    )


def branches():
    return Lambda(lambda m, x, left=True: (m.a if left else m.b)(x), a=nn.Tanh(), b=nn.ReLU())


class ThreadedDataParallel(nn.DataParallel):
    """DataParallel's own `forward` on three threads of the CPU, which finish in reverse order."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, 0, [0, 1, 2]
        self.src_device_obj = self.output_device = torch.device("cpu")

    def scatter(self, inputs, kwargs, device_ids):
        shares = inputs[0].chunk(len(device_ids))
        return [(share,) for share in shares], [kwargs] * len(shares)

    def replicate(self, module, device_ids):
        def copy(original):
            replica = original._replicate_for_data_parallel()
            vars(replica).update(original._parameters)
            replica._modules = {name: copy(child) for name, child in original._modules.items()}
            return replica

        return [copy(module) for _ in device_ids]

    def parallel_apply(self, replicas, inputs, kwargs):
        results = [None] * len(replicas)

        def work(index):
            try:
                results[index] = replicas[index](*inputs[index], **kwargs[index])
            except Exception as error:
                results[index] = error

        for index in reversed(range(len(replicas))):
            thread = threading.Thread(target=work, args=(index,))
            thread.start()
            thread.join()
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def gather(self, outputs, output_device):
        return torch.cat(outputs)


def leftovers(model):
    """Every hook and every replaced method on the model."""
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = [hook for m in model.modules() for name in tables for hook in vars(m)[name].values()]
    methods = [vars(m).get(name) for m in model.modules() for name in ("forward", "replicate")]
    return hooks + [method for method in methods if type(method).__name__ == "MethodHook"]


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = GPT2Config(n_layer=3, n_embd=8, n_head=2, vocab_size=20, n_positions=32, **ids)
    return GPT2LMHeadModel(config).eval()
