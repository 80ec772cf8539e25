import copy
import gc
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookline as hl
from hookline.errors import InputError, StateError
from tests.hooks.models import MLP, Lambda, branches, count_calls, leftovers, runs_twice, tiny_gpt2


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_each_call_refills_the_cache_with_new_tensors(mode):
    model, batches, kept = MLP(), [torch.randn(3, 4), torch.randn(7, 4)], []
    with hl.capture(model, ["linear1", "linear2:input", ""]) as cache, mode():
        assert not cache
        for x in batches:
            model(x)
            kept.append(dict(cache))
    for x, got in zip(batches, kept, strict=True):
        hidden = model.linear1(x)
        assert_close(got, {"linear1": hidden, "linear2:input": hidden.relu(), "": model(x)})
        assert not got["linear1"].requires_grad
    assert cache["linear1"] is kept[-1]["linear1"]


def test_in_place_operations_reach_nothing_that_was_captured():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(9, 4)
    with hl.capture(model, ["0", "1:input", "1"]) as cache:
        model(x).zero_()
    hidden = model[0](x)
    assert_close(dict(cache), {"0": hidden, "1:input": hidden, "1": hidden.relu()})


def test_a_language_model():
    model, ids = tiny_gpt2(), torch.randint(20, (2, 5))
    sites = ["transformer.h.*", "transformer.wpe", "transformer", "", ":output.loss", ":input"]
    with hl.capture(model, sites) as cache:
        mask = torch.ones_like(ids)
        out = model(attention_mask=mask, input_ids=ids, labels=ids, output_hidden_states=True)
    assert_close(cache["transformer.h.1"], out.hidden_states[2])
    assert_close(cache["transformer"], out.hidden_states[-1])
    assert cache["transformer.wpe"].shape == (1, 5, 8)  # sites need not agree on a batch size
    assert_close([cache[""], cache[":output.loss"], cache[":input"]], [out.logits, out.loss, ids])

    with hl.capture(model, ["", "transformer.h.0.attn"], whole=True) as cache:
        out = model(ids)
    assert type(cache[""]) is type(out)
    assert cache[""].logits is cache[""]["logits"] is not out.logits
    assert isinstance(cache["transformer.h.0.attn"], tuple)

    with hl.capture(model, "transformer.h.1") as cache:
        model.generate(ids, max_new_tokens=3)
    assert cache["transformer.h.1"].shape == (2, 1, 8)  # the last step


def test_elements_of_outputs():
    model, x = nn.Sequential(nn.LSTM(4, 3)), torch.randn(5, 2, 4)
    with hl.capture(model, ["0", "0:output[1]", "0:output[1][-1]", "0:output.1.1"]) as cache:
        out, (h, c) = model(x)
    assert_close(list(cache.values()), [out, h, c, c])
    with pytest.raises(InputError, match=r"elements: 0, 1\) has no element 2"):  # noqa: SIM117
        with hl.capture(model, "0:output[2]"):
            model(x)
    model = Lambda(lambda m, x: (x, None))
    with pytest.raises(InputError, match="holds no tensor"), hl.capture(model, ":output[1]"):
        model(x)


class Mixer(nn.Module):
    def forward(self, scale, first, second=None, *, mask=None):
        return first


@pytest.mark.parametrize("by_keyword", [False, True])
def test_inputs_are_the_same_by_position_and_by_keyword(by_keyword):
    model, (a, b, mask) = Mixer(), torch.randn(3, 2)
    sites = [":input", ":input[1]", ":input.first", ":input[2]", ":input.second", ":input.mask"]
    with hl.capture(model, sites) as cache:
        model(mask=mask, second=b, first=a, scale=2) if by_keyword else model(2, a, b, mask=mask)
    assert_close(list(cache.values()), [a, a, a, b, b, mask])
    with pytest.raises(InputError, match="'first', not 'mask'"), hl.capture(model, ":input.mask"):
        model(2, a)


@pytest.mark.parametrize("stop", [False, True])
def test_a_module_that_runs_twice_needs_its_call_chosen(stop):
    model, x = runs_twice(), torch.randn(3, 4)
    with pytest.raises(InputError, match="'shared@1'"), hl.capture(model, "shared", stop=stop):
        model(x)
    with pytest.raises(InputError, match="ran 2 time"), hl.capture(model, "shared@2", stop=stop):
        model(x)
    with hl.capture(model, ["shared@0", "shared@1"], stop=stop) as cache:
        model(x + 1)
        model(x)
    assert_close(list(cache.values()), [model.shared(x), model(x)])


def test_a_skipped_site_is_an_error_and_never_an_old_value():
    model, x = branches(), torch.randn(3)
    with hl.capture(model, "a") as cache:
        with pytest.raises(KeyError, match="has not run"):
            cache["a"]
        model(x)
        with pytest.raises(InputError, match="'a' did not run"):
            model(x, left=False)
        assert cache.get("a") is None
    with pytest.raises(KeyError, match="not among the sites 'a'"):
        cache["b"]


@pytest.mark.parametrize("sites", [[], ["linear1@all"]])
def test_sites_that_cannot_be_captured(sites):
    with pytest.raises(InputError, match=r"no sites|for edits"), hl.capture(MLP(), sites):
        pass


def test_calls_that_bypass_the_model():
    model, x = nn.Sequential(MLP(), nn.Tanh()), torch.randn(3, 4)
    expected = model[0].linear1(x)
    for call in (model.forward, model[0]):
        with hl.capture(model, "0.linear1", stop=True) as cache:
            model(x + 1)
            call(x)
            assert_close(cache["0.linear1"], expected)
            with pytest.raises(InputError, match="cannot be told apart"):
                call(x)
    with pytest.raises(InputError, match="'1' did not run"), hl.capture(model, ["0.linear1", "1"]):
        model[0](x)


def test_stop_cuts_after_the_site_that_really_runs_last():
    order = {"tail": nn.Tanh(), "late": nn.Linear(4, 4), "early": nn.Linear(4, 4)}
    model, x = Lambda(lambda m, x: m.tail(m.late(m.early(x))), **order), torch.randn(3, 4)
    calls = count_calls(model.tail)
    with hl.capture(model, ["late", "early"], stop=True) as cache:
        model(x + 1)
        assert [model(x), model(x), len(calls)] == [None, None, 1]
    assert_close(cache["late"], model.late(model.early(x)))

    late = []
    model.late.register_forward_hook(lambda *_: late.append(1))
    with hl.capture(model, "late:input@0", stop=True) as cache:
        model(x)
    assert (len(late), len(calls), len(leftovers(model))) == (0, 1, 2)


@pytest.mark.parametrize("outer_stops", [False, True])
@pytest.mark.parametrize(("outside", "inside"), [("linear1", "linear2"), ("linear2", "linear1")])
def test_a_stop_waits_for_every_nested_capture(outer_stops, outside, inside):
    model, x = MLP(), torch.randn(3, 4)
    with hl.capture(model, ["linear1", "linear2"]) as expected:
        model(x)
    calls = count_calls(model.linear3)
    with hl.capture(model, outside, stop=outer_stops) as outer:
        with hl.capture(model, inside, stop=True) as inner:
            model(x + 1)
            model(x)
        assert_close({**outer, **inner}, dict(expected))
        assert len(calls) == 1
        assert (model(x) is None) == outer_stops


def test_contexts_may_end_in_any_order():
    model = MLP()
    contexts = [hl.capture(model, "linear1@0", stop=True) for _ in range(2)]
    for context in contexts:
        context.__enter__()
    contexts[0].__exit__(None, None, None)
    assert model(torch.randn(1, 4)) is None
    contexts[1].__exit__(None, None, None)
    assert not leftovers(model)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_failures_leave_only_other_peoples_hooks(error):
    model, x, failures = MLP(), torch.randn(3, 4), [error, error]

    def fail(*_):
        if failures:
            raise failures.pop()

    model.linear2.register_forward_hook(fail)
    with pytest.raises(error), hl.capture(model, ["linear1", "linear3"], stop=True):
        model(x)
    assert leftovers(model) == [fail]
    with hl.capture(model, ["linear1", "linear3"]) as cache:
        with pytest.raises(error):
            model(x + 1)
        model(x)
    assert_close(cache["linear1"], model.linear1(x))


def test_a_model_that_calls_itself_is_in_one_pass():
    model = Lambda(lambda m, x, n: m(m.step(x), n - 1) if n else x, step=nn.Tanh())
    with hl.capture(model, "step@1") as cache:
        model(torch.ones(1), 3)
    assert_close(cache["step@1"], torch.ones(1).tanh().tanh())


def test_a_model_copied_inside_the_block_is_not_hooked():
    model, x = MLP(), torch.randn(3, 4)
    with hl.capture(model, "linear1@0", stop=True), hl.edit(model, {"relu": torch.zeros_like}):
        twin = copy.deepcopy(model)
    assert_close(twin(x), model(x))


def test_overlapping_threads_are_refused():
    inside, go = threading.Event(), threading.Event()
    model = Lambda(lambda m, x: (inside.set(), go.wait(10), m.a(x)), a=nn.Tanh())
    with hl.capture(model, "a") as cache:
        thread = threading.Thread(target=model, args=(torch.ones(1),))
        thread.start()
        inside.wait(10)
        with pytest.raises(StateError, match="Two threads"):
            model(torch.zeros(1))
        go.set()
        thread.join()
    assert_close(cache["a"], torch.ones(1).tanh())


def test_a_pass_holds_on_to_nothing_from_the_one_before():
    model = MLP()
    gc.disable()
    try:
        with hl.capture(model, "linear1@0", stop=True) as cache:
            x = torch.randn(3, 4)
            model(x)
            held = [weakref.ref(x), weakref.ref(cache["linear1@0"])]
            x = torch.randn(3, 4)
            model(x)
            assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


def test_list_sites_changes_nothing():
    model = Lambda(
        lambda m, x: m.twice(m.norm(x)),
        norm=nn.BatchNorm1d(4),
        twice=runs_twice().eval(),
        spare=nn.ModuleList([nn.ReLU()]),
    )
    assert hl.list_sites(nn.DataParallel(model), torch.randn(3, 4)) == [
        ("norm", "BatchNorm1d", (3, 4), 1),
        ("twice", "Lambda", (3, 4), 1),
        ("twice.shared", "Linear", (3, 4), 2),
        ("twice.middle", "Tanh", (3, 4), 1),
        ("spare.0", "ReLU", None, 0),
    ]
    assert (model.training, model.twice.training) == (True, False)
    assert model.norm.num_batches_tracked == 0
    assert not leftovers(model)


def test_every_step_is_kept_in_order_with_its_gradient():
    model, xs = nn.Sequential(nn.Linear(3, 2), nn.Identity()), torch.randn(3, 4, 3)
    with hl.capture(model, ["0", "0:grad_output"], steps=True) as cache:
        assert not cache
        sum(n * model(x).sum() for n, x in enumerate(xs)).backward()
    assert all(map(torch.equal, cache["0"], map(model, xs)))
    assert [step.unique().item() for step in cache["0:grad_output"]] == [0, 1, 2]


def test_an_encoder_has_one_step_of_generation_and_its_decoder_many():
    import transformers

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([[3, 4, 5]])
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 4}
    with hl.capture(model, ["encoder.block.0", "lm_head"], steps=True) as cache:
        result = model.generate(ids, max_new_tokens=4, **options)
    assert [step.shape for step in cache["encoder.block.0"]] == [(1, 3, 8)]
    assert torch.equal(torch.cat(cache["lm_head"], 1), torch.stack(result.logits, 1))
