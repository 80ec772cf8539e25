"""The same programs on tdhook and on Hookline, then what only Hookline gets right."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from hookline.compat import tdhook as ours
from tests.hooks.models import MLP, Lambda, count_calls, leftovers


@pytest.fixture(params=["tdhook", "hookline.compat.tdhook"])
def td(request):
    names = {}
    for part in ("contexts", "hooks", "modules", "_types"):
        names |= vars(import_module(f"{request.param}.{part}"))
    return SimpleNamespace(**names)


@pytest.fixture
def model():
    return MLP()


@pytest.fixture
def x():
    return torch.randn(3, 4)


def batch(x):
    return TensorDict({"input": x}, batch_size=[len(x)])


def factory(td, name="a", log=None, change=lambda output: output + 1, fail_in=None):
    """A factory that changes the model's output and logs its steps."""
    log = [] if log is None else log

    def note(step):
        if step == fail_in:
            raise OSError(step)
        log.append(f"{step} {name}")

    class Factory(td.HookingContextFactory):
        def _prepare_module(self, module, in_keys, out_keys, extra_relative_path):
            note("prepare")
            return module

        def _restore_module(self, module, in_keys, out_keys, extra_relative_path):
            note("restore")
            return module

        def _hook_module(self, module):
            handle = module.register_submodule_hook("", lambda m, args, out: change(out), "fwd")
            note("hook")
            return td.MultiHookHandle([handle])

    return Factory()


def test_a_context_is_reusable_and_cannot_be_misused(td, model, x):
    plain, context = model(x), factory(td).prepare(model)
    for _ in range(2):
        with context as hooked:
            data = batch(x)
            assert hooked(data) is data
            assert_close([data["output"], hooked(x), model(x)], [plain + 1] * 3)
            assert context._in_context
            assert hooked.linear1 is model.linear1
            for misuse in (context.__enter__, hooked.restore):
                with pytest.raises(RuntimeError):
                    misuse()
        assert not context._in_context
        assert not leftovers(model)
    disablers = [context.disable, context.disable_hooks, hooked.disable_context]
    for misuse in (lambda: hooked(x), hooked.restore, *disablers):
        with pytest.raises(RuntimeError), misuse():
            pass


def test_a_live_module_and_disabling(td, model, x):
    plain, log = model(x), []
    hooked = factory(td, log=log).prepare(model, return_context=False)
    with hooked.disable_context_hooks():
        assert_close(hooked(x), plain)
    with hooked.disable_context() as raw:
        assert raw is model
        assert_close(raw(x), plain)
    assert_close(hooked(x), plain + 1)
    hooked.restore()
    steps = ["prepare", "hook", "hook", "restore", "prepare", "hook", "restore"]
    assert log == [f"{step} a" for step in steps]
    assert not leftovers(model)
    with pytest.raises(RuntimeError):
        td.HookedModule.from_module(model, ["input"], ["output"]).restore()


def test_composites_and_pre_factories_keep_their_order(td, model, x):
    plain, log = model(x), []
    add, double = factory(td, "a", log), factory(td, "b", log, lambda output: output * 2)
    with td.CompositeHookingContextFactory(add, double).prepare(model) as hooked:
        assert_close(hooked(x), (plain + 1) * 2)
    assert log == ["prepare a", "prepare b", "hook a", "hook b", "restore b", "restore a"]
    log.clear()
    with td.HookingContext(double, model, pre_factories=[td.HookingContextFactory()]) as hooked:
        assert_close(hooked(x), plain * 2)
    quiet = factory(td, "a", log, lambda output: None)
    log.clear()
    with td.HookingContext(double, model, pre_factories=[quiet]) as hooked:
        assert_close(hooked(x), plain * 2)
    assert log == ["prepare a", "hook a", "prepare b", "hook b", "restore b", "restore a"]


def test_subclasses_choose_classes_and_their_arguments(td, model, x):
    class Tagged(td.HookedModule):
        def __init__(self, *args, tag, **kwargs):
            super().__init__(*args, **kwargs)
            self.tag = tag

    class Caching(td.HookingContextFactory):
        _hooking_context_class = td.HookingContextWithCache
        _hooked_module_class = Tagged

        def __init__(self, **options):
            super().__init__()
            self._hooking_context_kwargs.update(options)
            self._hooked_module_kwargs["tag"] = 7

        def _hook_module(self, module):
            return td.MultiHookHandle([module.get(module.hooking_context.cache, "relu")[0]])

    cache = TensorDict(old=torch.ones(1))
    with Caching(cache=cache, clear_cache=False).prepare(model):
        assert "old" in cache
    context = Caching(cache=cache).prepare(model)
    with context as hooked:
        assert (hooked.tag, hooked.relative_path) == (7, "td_module.module")
        hooked(x)
    assert context.cache is cache
    assert_close(cache.to_dict(), {"relu_output": model.linear1(x).relu()})
    context.clear()
    assert cache.is_empty()
    with pytest.raises(ValueError, match="override"):
        td.CompositeHookingContextFactory(Caching())


def test_keys(td, model, x):
    prepare = td.HookingContextFactory().prepare
    with prepare(model, {"x": "data"}, [("out", "y")]) as hooked:
        assert_close(hooked(TensorDict(data=x))["out", "y"], model(x))
    wrapped = TensorDictModule(model, ["a"], ["b"])
    with prepare(wrapped, ["a"], ["b"]) as hooked:
        assert (hooked.relative_path, hooked.in_keys) == ("td_module", ["a"])
    for keys in ({"in_keys": ["c"]}, {"out_keys": ["a"]}, {"in_keys": [1]}, {"in_keys": [()]}):
        with pytest.raises(ValueError, match="_keys"):
            prepare(wrapped, **keys)
    keys = ["a", ("a", "b"), (), ("a", 1), ["a"]]
    assert [bool(isinstance(key, td.UnraveledKey)) for key in keys] == [True] * 2 + [False] * 3


def test_get_set_and_stop(td, model, x):
    hooked, cache = td.HookedModule.from_module(model, ["input"], ["output"]), TensorDict()
    plain = model(x)
    handle, proxy = hooked.get(cache, "module.linear2")
    assert proxy.resolve() is None
    with hooked.set("module.linear2", proxy), hooked.set("module.relu", None), handle:
        assert_close(hooked(x), plain)
    assert list(cache.keys()) == ["module.linear2_output"]
    with hooked.set("td_module.module.linear2", proxy, relative=False):
        assert_close(hooked(-x), plain)
    with hooked.set_input("module.linear1", (x,)):
        assert_close(hooked(-x), plain)
    with hooked.set("module.relu", (x,)), pytest.raises(RuntimeError, match="tuple"):
        hooked(x)
    with hooked.stop("module.relu"), pytest.raises(td.EarlyStoppingException):
        hooked(x)
    assert not leftovers(model)


def test_callbacks_get_their_arguments_by_keyword(td, model, x):
    seen = {}

    def note(**given):
        seen[given["direction"], "key" in given] = set(given) - {"module", "direction"}
        return x if "key" in given else None

    hooked = td.HookedModule.from_module(model, ["input"], ["output"])
    expected = {
        "fwd": {"args", "output"},
        "fwd_kwargs": {"args", "kwargs", "output"},
        "fwd_pre": {"args"},
        "fwd_pre_kwargs": {"args", "kwargs"},
        "bwd": {"grad_input", "grad_output"},
        "bwd_pre": {"grad_output"},
    }
    backward = {"grad_enabled": True, "run_callback": lambda m, data: m(data).sum().backward()}
    with hooked.run(x, **backward) as run:
        for direction in expected:
            run.get("module.relu", callback=note, direction=direction)
            run.set("module.relu", None, callback=note, direction=direction)
    for direction, names in expected.items():
        assert (seen[direction, True], seen[direction, False]) == (
            names | {"key"},
            names | {"value"},
        )
    suffixes = ("output", "input", "grad_input", "grad_output")
    assert set(run.cache.keys()) == {f"module.relu_{suffix}" for suffix in suffixes}
    with pytest.raises(ValueError, match="missing"):
        hooked.get(TensorDict(), "module.relu", callback=lambda output: output)


def test_runs(td, model, x):
    hidden, calls, outer = model.linear1(x), count_calls(model.linear3), TensorDict()
    with td.HookingContextFactory().prepare(model) as hooked:
        with hooked.run(batch(x), outer, run_name="clean", run_sep="/") as run:
            proxy = run.get("linear1")
            run.save("relu")
            run.stop("linear2")
            assert run.cache.is_empty()
        assert not calls
        assert not proxy.resolve().requires_grad
        assert_close(run.cache.to_dict(), {"linear1_output": hidden})
        assert_close(outer.to_dict(), {"clean/relu_output": hidden.relu()})
        with pytest.raises(RuntimeError):
            run.get("relu")
        with hooked.run(data := batch(-x)) as patched:
            patched.set("linear1", proxy)
            patched.save_input("relu", callback=lambda args, **_: args[0])
        assert_close([data["output"], patched.cache["run.relu_input"]], [model(x), hidden])
    assert len(leftovers(model)) == 1


def test_gradients_in_a_run(td, model, x):
    hooked = td.HookedModule.from_module(model, ["input"], ["output"])
    with hooked.run(batch(x), run_callback=lambda m, d: m(d)["output"].sum().backward()) as run:
        run.set_grad("module.linear3", (torch.ones(3, 5),))
        proxy = run.get_grad_output(
            "module.linear2", callback=lambda grad_output, **_: grad_output[0]
        )
    assert_close(
        [proxy.resolve(), model.linear2.bias.grad], [torch.ones(3, 5), torch.full([5], 3.0)]
    )
    with hooked.run(data := batch(x), grad_enabled=True) as run:
        proxy = run.get("module.linear2")
    (gradient,) = torch.autograd.grad(data["output"].sum(), proxy.resolve())
    assert_close(gradient, model.linear3.weight.sum(0).expand(3, 5))


def test_registering(td, model, x):
    order = []
    model.layers = nn.ModuleList([nn.Tanh()])
    hooked = td.HookedModule.from_module(model, ["input"], ["output"])
    for hook, direction in [(lambda m, a: None, "fwd"), (lambda m, a, o: None, "sideways")]:
        with pytest.raises(ValueError, match=direction):
            hooked.register_submodule_hook("module.relu", hook, direction)
    with pytest.warns(UserWarning, match="ModuleList"):
        hooked.register_submodule_hook("module.layers", lambda *_: None, "fwd").remove()
    many = td.MultiHookManager(r"linear[12]|elu").register_hook(
        hooked, lambda name: lambda *_: order.append(name), relative_path="td_module.module"
    )
    first = td.register_hook_to_module(model.linear2, lambda *_: order.append(0), "fwd", True)
    with many + td.MultiHookHandle([first]), td.MultiHookManager().register_hook(model, None):
        model(x)
    assert order == ["linear1", 0, "linear2"]
    assert not leftovers(model)
    with pytest.raises(TypeError):
        many + first


def test_paths(td):
    layers, odd = nn.Sequential(*(nn.Tanh() for _ in range(4))), MLP()
    root = Lambda(None, layers=layers, d=nn.ModuleDict({"k": odd}), **{"odd/name": odd})
    expected = {"": root, "layers.0": layers[0], "layers[-1]": layers[3], "d['k'].relu": odd.relu}
    expected |= {"<odd/name>.relu": odd.relu, "layers.<2>": layers[2], "layers[1:3][1]": layers[2]}
    for path, module in expected.items():
        assert td.resolve_submodule_path(root, path) is module
    for path in ("nothing", "layers[9]", "d['x']", "<odd/name", "layers["):
        with pytest.raises(ValueError, match="Invalid submodule path"):
            td.resolve_submodule_path(root, path)


# Better here.


def test_both_spellings_give_the_same_objects():
    for part in (ours.contexts, ours.hooks, ours.modules):
        assert all(getattr(ours, name) is getattr(part, name) for name in part.__all__)


@pytest.mark.parametrize("step", ["prepare", "hook"])
@pytest.mark.parametrize("composite", [False, True])
def test_a_failed_entry_leaves_nothing_behind(model, step, composite):
    log = []
    good, bad = factory(ours, "a", log), factory(ours, "b", log, fail_in=step)
    context = ours.HookingContext(bad, model, pre_factories=[good])
    if composite:
        context = ours.CompositeHookingContextFactory(good, bad).prepare(model)
    calls = count_calls(model.relu)
    with pytest.raises(OSError, match=step), context:
        pass
    prepared = [line.split()[1] for line in log if line.startswith("prepare")]
    assert [line.split()[1] for line in log if line.startswith("restore")] == prepared[::-1]
    assert (context._in_context, len(leftovers(model)), calls) == (False, 1, [])


def test_a_failed_restore_still_undoes_the_rest(model):
    log = []
    parts = factory(ours, "a", log), factory(ours, "b", log, fail_in="restore")
    context = ours.CompositeHookingContextFactory(*parts).prepare(model)
    with pytest.raises(OSError, match="restore"), context as hooked:
        hooked.set("relu", None)  # and its handle is forgotten
    assert (log[-1], context._in_context, leftovers(model)) == ("restore a", False, [])


def test_in_keys_may_map_keys_to_arguments(model, x):
    with ours.HookingContextFactory().prepare(model, {("my", "data"): "x"}) as hooked:
        assert_close(hooked(TensorDict({("my", "data"): x}))["output"], model(x))


def test_disabling_nests(model, x):
    plain, context = model(x), factory(ours).prepare(model)
    with context:
        with context.disable():
            with context.disable(), context.disable_hooks():
                pass
            assert_close(model(x), plain)
        assert_close(model(x), plain + 1)


def test_a_run_whose_block_raised_does_not_execute(model, x):
    calls, hooked = count_calls(model), ours.HookedModule.from_module(model, ["input"], ["output"])
    with pytest.raises(ValueError, match="closest"), hooked.run(batch(x)) as run:  # noqa: PT012
        run.get("module.relu")
        run.get("module.rule")
    assert (calls, len(leftovers(model))) == ([], 1)


def test_set_before_a_call_with_keywords(x):
    model = Lambda(lambda m, x, scale: x * scale)
    with ours.HookingContextFactory().prepare(model) as hooked:
        for value, expected in [((x,), 2 * x), (((x,), {"scale": 3}), 3 * x)]:
            with hooked.set("", value, direction="fwd_pre_kwargs"):
                assert_close(model(-x, scale=2), expected)


def test_gradients_are_what_their_suffixes_name(model, x):
    with ours.HookingContextFactory().prepare(model) as hooked:  # noqa: SIM117
        with hooked.run(x, run_callback=lambda m, x: m(x).sum().backward()) as run:
            run.get_grad("linear3")
            run.save_grad_output("linear3")
    expected = {"linear3_grad_input": model.linear3.weight.sum(0).expand(3, 5)}
    assert_close(run.cache.to_dict(), expected | {"run.linear3_grad_output": torch.ones(3, 2)})


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_in_place_operations_reach_neither_the_cache_nor_a_set_value(x, grad_enabled):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    with ours.HookingContextFactory().prepare(model) as hooked:
        with hooked.run(x, grad_enabled=grad_enabled) as run:
            proxies = run.get("0"), run.get_input("1")
        with hooked.run(-x) as patched:
            patched.set("0", proxies[0])
    assert_close([proxy.resolve() for proxy in proxies], [model[0](x)] * 2)


@pytest.mark.parametrize("kind", ["MutableWeakRef", "TensorDictRef"])
def test_hooks_fill_the_cache_that_a_reference_was_last_given(td, model, x, kind):
    first, second = TensorDict(), TensorDict()
    reference = getattr(td, kind)(first)
    proxy = td.CacheProxy("out", reference)
    with td.register_hook_to_module(
        model, td.HookFactory.make_caching_hook("out", reference), "fwd"
    ):
        reference.set(second)
        output = model(x)
    assert_close(proxy.resolve(), output)
    assert (list(first.keys()), list(second.keys())) == ([], ["out"])
    if kind == "TensorDictRef":
        reference.set(None)
    del second
    with pytest.raises(ValueError, match="Dead reference"):
        proxy.resolve()


def test_a_path_may_lead_through_a_module_that_was_never_initialised(td):
    bare = nn.Module.__new__(nn.Module)
    vars(bare)["names"] = ["a", "b"]
    assert td.resolve_submodule_path(bare, "names[1]") == "b"


def test_a_path_becomes_a_module_name_where_it_has_one(td):
    named = ["h[3].mlp", "experts['a'][0]", "<odd/one>.fc", ".h.0", ""]
    assert list(map(td.submodule_path_to_name, named)) == [
        "h.3.mlp",
        "experts.a.0",
        "odd/one.fc",
        "h.0",
        "",
    ]
    for path in ("h[-2].mlp", "h[:2]", "h.pop()"):
        assert td.submodule_path_to_name(path) == path
