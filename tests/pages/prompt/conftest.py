from types import SimpleNamespace

import pytest
import torch

import hookline as hl
from hookline.coders import Provenance
from tests import made_coders, tiny

SITE = "transformer.h.0"


@pytest.fixture(scope="package")
def made(tmp_path_factory):
    """A tiny model in a folder, a store of its first block and its MLPs, and random coders."""
    folder = tmp_path_factory.mktemp("prompt")
    model = hl.load_model(tiny.gpt2(folder / "model", layers=2))
    texts = [record["text"] for record in tiny.records(8)]
    hl.collect_from(model, texts, sites=[SITE, *model.mlp_sites()], out=folder / "store")
    store = hl.open_store(folder / "store")
    torch.manual_seed(0)
    config = hl.SparseAutoencoderConfig(
        tiny.WIDTH, 24, architecture="topk", k=made_coders.K, subtract_bias=False
    )
    origin = Provenance(model=model.name, revision=model.revision, site=SITE)
    sae = made_coders.made(hl.SparseAutoencoder, config, origin)
    sae.save(folder / "sae")
    coders = made_coders.transcoders(model.mlp_sites(), tiny.WIDTH, cross_layer=True)
    return SimpleNamespace(
        folder=folder, model=model, store=store, site=SITE, sae=sae, coders=coders
    )
