"""`collect` on plain modules: every stored row is the model's own value."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hookline as hl
from hookline.errors import InputError, WriteError


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 3))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(20, 4), nn.Linear(4, 6)

    def forward(self, input_ids, attention_mask):
        padding = torch.where(attention_mask.bool(), 0, torch.nan)[..., None]
        return {"hidden": self.mix(self.embed(input_ids) + padding)}


MASK = torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]])
IDS = torch.arange(16).view(4, 4)
PADDED = {
    "input_ids": IDS,
    "attention_mask": MASK,
    "label": ["b", "a", "b", "c"],
    "note": list("wxyz"),
}


@pytest.fixture
def collect(tmp_path):
    def run(model, sites, batches, **options):
        return hl.open_store(hl.collect(model, sites, batches, tmp_path, "store", **options))

    return run


class Unsized(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter(self.x)


@pytest.mark.parametrize(
    "batches",
    [
        lambda x: x.split(4),
        lambda x: iter(x.split(4)),
        lambda x: DataLoader(TensorDataset(x), 4),
        lambda x: DataLoader(TensorDataset(x, x), 4),
        lambda x: DataLoader(Unsized(x), 4),
        lambda x: [{"input": part} for part in x.split(4)],
        lambda x: [{"features": part, "label": part} for part in x.split(4)],
    ],
)
def test_any_kind_of_batch_gives_aligned_sites(collect, batches):
    model, x = mlp(), torch.randn(9, 5)
    model[3].eval()
    store = collect(model, ["0", "3"], batches(x))
    assert [module.training for module in model] == [True, True, True, False]
    torch.testing.assert_close(store["0"][:], model[0](x))
    torch.testing.assert_close(store["3"][:], model.eval()(x))


def test_passes_after_the_first_stop_at_the_last_site(collect):
    model, calls = mlp(), []
    model[3].register_forward_hook(lambda *_: calls.append(1))
    assert len(collect(model, "0", torch.randn(5, 2, 5))) == 10
    assert len(calls) == 1


def test_a_model_that_fails_after_the_site_is_run_only_that_far(collect):
    model, x = nn.Sequential(nn.Linear(5, 2), nn.Linear(7, 1)), torch.randn(4, 5)
    torch.testing.assert_close(collect(model, "0", x.split(2))["0"][:], model[0](x))


def test_a_shared_module_needs_its_call_chosen(collect):
    layer, x = nn.Linear(5, 5), torch.randn(4, 5)
    model = nn.Sequential(layer, layer)
    with pytest.raises(InputError, match="0@1"):
        collect(model, "0", [x])
    torch.testing.assert_close(collect(model, "0@1", [x])["0@1"][:], model(x))


def test_a_site_that_never_runs_leaves_no_store(collect, tmp_path):
    model = Encoder()
    model.unused = nn.Linear(1, 1)
    with pytest.raises(InputError, match="did not run"):
        collect(model, "unused", [PADDED])
    with pytest.raises(InputError, match="not a store"):
        hl.open_store(tmp_path / "store", unfinished=True)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_paths_see_through_wrappers(collect, wrap):
    model, x = mlp(), torch.randn(6, 5)
    torch.testing.assert_close(collect(wrap(model), "0", x.split(2))["0"][:], model[0](x))


def test_a_cnn_by_sample_by_patch_and_pooled(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()), torch.randn(5, 3, 4, 5)
    maps = model[0](x).detach()
    expected = {
        ("samples", None): maps,
        ("patches", None): maps.permute(0, 2, 3, 1).reshape(-1, 4),
        ("patches", "mean"): maps.mean((2, 3)),
    }
    for (rows, pool), values in expected.items():
        path = hl.collect(model, "0", x.split(2), tmp_path, f"{rows}{pool}", rows=rows, pool=pool)
        torch.testing.assert_close(hl.open_store(path)["0"][:], values)
    with pytest.raises(InputError, match='rows="patches"'):
        hl.collect(model, "0", [x], tmp_path, "tokens", rows="tokens")


def test_tokens_under_a_mask_padded_on_either_side(collect):
    model, real = Encoder(), MASK.bool()
    store = collect(model, ["embed", "mix"], [PADDED, PADDED], rows="tokens", save_target=True)
    torch.testing.assert_close(store["mix"][9:], model(IDS, MASK)["hidden"][real])
    assert torch.equal(store["embed"][:9], model.embed(IDS[real]))
    assert store["token"][9:].tolist() == IDS[real].tolist()
    assert store["position"][9:].tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 3]
    assert store["document"][9:].tolist() == [4, 4, 4, 5, 5, 7, 7, 7, 7]
    assert "".join(store.labels[i] for i in store["target"][9:]) == "bbbaacccc"
    assert store.sequences([5])[0].tolist() == [6, 7]
    assert hl.describe(store)["left_out"] == {"padding": 14}


def test_labels_per_token_follow_their_tokens(collect):
    batch = {**PADDED, "labels": IDS + 100}
    store = collect(Encoder(), "mix", [batch], rows="tokens", keep_first=False, save_target=True)
    assert store["target"][:].tolist() == [101, 102, 107, 113, 114, 115]
    assert hl.describe(store)["left_out"] == {"padding": 7, "first_position": 3}


@pytest.mark.parametrize(
    ("pool", "reduce"),
    [("mean", lambda x: x.mean(0)), ("first", lambda x: x[0]), ("last", lambda x: x[-1])],
)
def test_pooling_counts_real_tokens_only(collect, pool, reduce):
    model = Encoder()
    hidden = model(IDS, MASK)["hidden"]
    store = collect(model, "mix", [PADDED], pool=pool, save_target=True)
    expected = torch.stack([reduce(hidden[i][MASK[i].bool()]) for i in (0, 1, 3)])
    torch.testing.assert_close(store["mix"][:], expected)
    assert [store.labels[i] for i in store["target"][:]] == ["b", "a", "c"]
    assert hl.describe(store)["left_out"]["empty_sample"] == 1


def test_max_norm_drops_a_row_from_every_column_and_counts_it(collect):
    x = torch.tensor([[1.0], [90], [2], [99], [98]])
    batches = zip(x.split(3), torch.arange(5).split(3), strict=True)
    store = collect(nn.Sequential(nn.Identity()), "0", batches, max_norm=10, save_target=True)
    assert (store["0"][:].tolist(), store["target"][:].tolist()) == ([[1], [2]], [0, 2])
    assert hl.describe(store)["left_out"] == {"max_norm": 3}


def test_inputs_and_nested_predictions_are_saved_untouched(tmp_path):
    class Model(nn.Sequential):
        def forward(self, x):
            return {"pair": (self[0](x), -x)}

    x = torch.tensor([[-1.0, 2.0]])
    flags = {"save_input": True, "save_prediction": True}
    path = hl.collect(Model(nn.ReLU(inplace=True)), "0", [x], tmp_path, "store", **flags)
    _, prediction, given = hl.CollectedDataset(path, get_prediction=True, get_input=True)[0]
    assert given.tolist() == x[0].tolist() == [-1, 2]
    assert [leaf.tolist() for leaf in prediction["pair"]] == [[0, 2], [0, -2]]


def test_a_transformer_encoders_fast_path_does_not_hide_rows(collect):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, x, mask = nn.TransformerEncoder(layer, 2), torch.randn(2, 4, 8), MASK[[0, 3]]
    batch = {"src": x, "src_key_padding_mask": mask == 0, "attention_mask": mask}
    store = collect(model, "layers.1", [batch], rows="tokens")
    expected = model(x, src_key_padding_mask=mask == 0)[mask.bool()]
    torch.testing.assert_close(store["layers.1"][:], expected)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batches"),
        (["text"], {}, "no tensor"),
        ([(torch.ones(2, 5),) * 3], {}, "3 parts"),
        ([torch.ones(2, 5)], {"save_target": True}, "no target"),
        ([(torch.ones(2, 5), torch.ones(3))], {"save_target": True}, "batch has 2 samples"),
        ([torch.ones(2, 5)], {"rows": "tokens"}, "no axis of positions"),
        ([(torch.ones(1, 5), [torch.nan])], {"save_target": True}, "every sample a label"),
        ([torch.ones(2, 5)], {"keep_first": False}, "needs positions"),
        ([torch.ones(2, 5)], {"rows": "words"}, "'samples', 'tokens', 'patches'"),
        ([torch.ones(2, 3, 5), torch.ones(2, 4, 5)], {}, "one row per token"),
        ([torch.full((2, 5), torch.nan)], {"max_norm": 1}, "NaN"),
        ([{"input": torch.ones(4, 4, 5), "mask": MASK}], {"rows": "tokens"}, "mask_key='mask'"),
        ([{"input": torch.ones(4, 3, 5), "attention_mask": MASK}], {"rows": "tokens"}, "line up"),
    ],
)
def test_what_cannot_be_stored_rightly_is_refused(collect, batches, options, message):
    with pytest.raises(InputError, match=message):
        collect(mlp(), "0", batches, **options)


def test_a_store_that_will_not_fit_is_refused_at_the_start(collect):
    class Endless:
        def __len__(self):
            return 10**16

        def __iter__(self):
            yield torch.ones(2, 5)
            pytest.fail("went on to a second batch")

    with pytest.raises(WriteError, match=r"needs 640,000\.0 TB.*free"):
        collect(mlp(), "0", Endless())


def test_pooling_can_leave_out_the_first_position(collect):
    model = Encoder()
    hidden = model(IDS, MASK)["hidden"]
    store = collect(model, "mix", [PADDED], pool="mean", keep_first=False)
    expected = torch.stack([hidden[i][MASK[i].bool()][1:].mean(0) for i in (0, 1, 3)])
    torch.testing.assert_close(store["mix"][:], expected)
    assert hl.describe(store)["left_out"]["first_position"] == 3


def test_a_site_without_positions_is_its_own_pool(collect):
    model, x = nn.Sequential(nn.Identity(), nn.Flatten()), torch.randn(3, 4, 5)
    store = collect(model, ["0", "1"], [x], pool="last")
    assert torch.equal(store["0"][:], x[:, -1])
    assert torch.equal(store["1"][:], x.flatten(1))


def test_a_feature_map_is_never_pooled_over_its_channels(collect):
    with pytest.raises(InputError, match='rows="patches"'):
        collect(nn.Sequential(nn.Conv2d(3, 4, 1)), "0", [torch.randn(2, 3, 5, 5)], pool="mean")


def test_a_feature_map_with_its_channels_last(collect):
    class Block(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).permute(0, 2, 3, 1))

    model, x = Block(nn.Conv2d(3, 6, 1), nn.Identity()), torch.randn(2, 3, 4, 4)
    store = collect(model, ["0", "1"], [x], rows="patches")
    torch.testing.assert_close(store["1"][:], model(x).reshape(32, 6))
    assert torch.equal(store["0"][:], store["1"][:])


def test_a_one_dimensional_convolution_has_its_positions_last(collect):
    model, x = nn.Sequential(nn.Conv1d(3, 4, 1)), torch.randn(2, 3, 7)
    torch.testing.assert_close(collect(model, "0", [x], pool="mean")["0"][:], model(x).mean(2))


@pytest.mark.parametrize("layer", [nn.GRU(4, 4), nn.TransformerEncoderLayer(4, 2, 4, dropout=0)])
def test_layers_that_put_positions_before_samples(collect, layer):
    class Model(nn.Sequential):
        def forward(self, x):
            result = self[0](x.transpose(0, 1))
            return result[0] if isinstance(result, tuple) else result

    model, x = Model(layer), torch.randn(5, 3, 4)
    with pytest.raises(InputError, match="batch_first=False"):
        collect(nn.Sequential(layer), "0", [x], pool="last")
    store = collect(model, "0", x.split(3), pool="last")  # The first batch is square.
    torch.testing.assert_close(store["0"][:], model(x)[-1])


def test_labels_per_patch_follow_their_patches(collect):
    labels = torch.arange(12).view(2, 2, 3)
    batch = (labels[:, None].float(), labels)
    store = collect(nn.Sequential(nn.Identity()), "0", [batch], rows="patches", save_target=True)
    assert store["target"][:].tolist() == store["0"][:, 0].tolist() == list(range(12))


def test_a_vector_of_labels_is_not_dealt_out_to_as_many_tokens(collect):
    batches = [(torch.ones(1, length, 5), torch.tensor([[7, 8, 9]])) for length in (2, 3)]
    store = collect(mlp(), "0", batches, rows="tokens", save_target=True)
    assert store["target"][:].tolist() == [[7, 8, 9]] * 5


def test_a_site_called_target_is_not_a_label(collect):
    model = nn.Sequential()
    model.target = nn.Identity()
    with pytest.raises(InputError, match="no target saved"):
        hl.CollectedDataset(collect(model, "target", [torch.ones(2, 2)]), get_target=True)


def test_a_recurrent_state_is_stored_by_sample(collect):
    model, x = nn.Sequential(nn.LSTM(3, 4, 2, batch_first=True)), torch.randn(2, 5, 3)
    states = collect(model, "0:output[1][0]", [x])["0:output[1][0]"][:]
    torch.testing.assert_close(states, model(x)[1][0].transpose(0, 1))


def test_a_mask_is_found_among_positional_inputs_and_not_taken_for_labels(collect):
    model = Encoder()
    with pytest.raises(InputError, match="looks like a mask"):
        collect(model, "embed", [(IDS, MASK)], rows="tokens")
    with pytest.raises(InputError, match="mask_key is 'real'"):
        collect(model, "embed", [IDS], rows="tokens", mask_key="real")
    store = collect(model, "embed", [((IDS, MASK), torch.arange(4))], rows="tokens")
    assert torch.equal(store["embed"][:], model.embed(IDS[MASK.bool()]))


def test_batches_of_numpy_arrays_and_tensordicts(collect):
    model, inputs = Encoder(), {"input_ids": IDS, "attention_mask": MASK}
    arrays = {name: value.numpy() for name, value in inputs.items()}
    labels = np.array(["b", "a", "b", "c"])
    batches = [{**arrays, "label": labels}, (TensorDict(inputs, [4]), labels.astype(object))]
    store = collect(model, "embed", batches, rows="tokens", save_target=True)
    assert torch.equal(store["embed"][:], model.embed(IDS[MASK.bool()]).repeat(2, 1))
    assert "".join(store.labels[i] for i in store["target"][:]) == "bbbaacccc" * 2


def test_a_target_that_the_model_needs_reaches_it(collect):
    class Model(nn.Sequential):
        def forward(self, source, target):
            return self[0](source + target)

    batch = {"source": torch.ones(1, 1), "target": torch.full((1, 1), 2.0)}
    store = collect(Model(nn.Identity()), "0", [batch], save_target=True)
    assert (store["0"][0].item(), store["target"][0].item()) == (3, 2)


def test_labels_are_never_rounded_to_the_first_batchs_dtype(collect, tmp_path):
    x = torch.ones(2, 5)
    with pytest.raises(InputError, match="cannot hold"):
        collect(mlp(), "0", [(x, [1, 2]), (x, [0.5, 1.5])], save_target=True)
    path = hl.collect(mlp(), "0", [(x, [0.5, 1]), (x, [2, 3])], tmp_path, "b", save_target=True)
    assert hl.open_store(path)["target"][:].tolist() == [0.5, 1, 2, 3]


def test_a_store_that_got_no_rows_can_be_collected_with_other_options(collect):
    model, x = nn.Sequential(nn.Identity()), torch.ones(3, 4)
    with pytest.raises(InputError, match="all were left out"):
        collect(model, "0", [x], max_norm=1)
    assert torch.equal(collect(model, "0", [x], max_norm=3)["0"][:], x)


def test_a_changed_setting_of_the_model_is_refused(collect):
    collect(nn.Sequential(nn.LeakyReLU(0.1)), "0", [-torch.ones(1, 1)])
    with pytest.raises(InputError, match="the model or its weights have changed"):
        collect(nn.Sequential(nn.LeakyReLU(0.2)), "0", [-torch.ones(1, 1)])


@pytest.mark.parametrize(
    ("sites", "batches", "message"),
    [("0:grad_output", [], "StoreWriter"), (0, [], "is a string"), ("0", None, "DataLoader")],
)
def test_wrong_arguments_are_explained(collect, sites, batches, message):
    with pytest.raises(InputError, match=message):
        collect(mlp(), sites, batches)
