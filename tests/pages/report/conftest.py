import json
from typing import NamedTuple

import pytest
import torch

import hookline as hl
from hookline.coders import Provenance
from hookline.collection import collect_from
from tests import tiny

HOSTILE = [
    "a</script><script>",
    "a<img src onerror=f>",
    "a<!--<script>",
    "a &lt; {{7}}",
    "a 👩‍🔬 and 🎉!",
    "a שלום עולם",
    "a مرحبا بك",
    "a\u202eevil\0\nnext",
]
LABEL = "<b>odd</b>"


class Run(NamedTuple):
    model: object
    store: object
    sae: object


def random_sae(store, latents=48, k=4):
    """An SAE of `store` whose latent 5 never fires."""
    column = store[store.sites[0]]
    config = hl.SparseAutoencoderConfig(column.shape[1], latents, architecture="topk", k=k)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        sae = hl.SparseAutoencoder(config, column[:].float().mean(0)).requires_grad_(False)
    sae.encoder.bias[5] = -1e4
    origin = store.provenance
    sae.provenance = Provenance(
        model=origin.model, site=column.name, pool=origin.options.get("pool")
    )
    return sae.eval()


@pytest.fixture(scope="package")
def text_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    model = tiny.gpt2(folder / "model")
    data = tiny.corpus(folder, 30)
    store = hl.open_store(collect_from(model, data, out=folder / "store", context=48))
    config = hl.SparseAutoencoderConfig(tiny.WIDTH, 96, architecture="topk", k=4)
    hl.train_sae(store, None, config, rows=2560, batch_size=256, out=folder / "sae")
    return Run(model, store, folder / "sae")


@pytest.fixture(scope="package")
def hostile_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    model, data = tiny.gpt2(folder / "<i>model&"), folder / "<u>data.jsonl"
    records = [{"text": text, "label": [LABEL, "even"][n % 2]} for n, text in enumerate(HOSTILE)]
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    store = hl.open_store(collect_from(model, data, out=folder / "store", label_column="label"))
    return Run(model, store, random_sae(store, latents=16, k=4))


@pytest.fixture
def image_run(tmp_path):
    model, data = tiny.dinov2(tmp_path / "model"), tiny.images(tmp_path / "images", 6)
    store = hl.open_store(collect_from(model, data, out=tmp_path / "store"))
    return Run(model, store, random_sae(store))


@pytest.fixture
def plain_run(tmp_path):
    with hl.StoreWriter(tmp_path / "store") as writer:
        writer.append({"x": torch.randn(200, 8)})
    store = hl.open_store(tmp_path / "store")
    return Run(None, store, random_sae(store))
