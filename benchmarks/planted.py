"""Rows made of known features, by `sae_lens.synthetic`, and how many of those an SAE finds."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import sae_lens
import torch
from sae_lens import synthetic
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from torch import Tensor

import hookline as hl
from benchmarks.harness import CACHE

ROWS, BATCH, LATENTS = 1 << 20, 1024, 1024


class Score(NamedTuple):
    mcc: float
    f1: float
    explained_variance: float
    l0: float


class _AsSaelens(NamedTuple):
    """What `eval_sae_on_synthetic_data` asks of an SAE."""

    W_dec: Tensor
    encode: Any
    decode: Any
    eval: Any


@dataclass
class Planted:
    """One model of features. `name` names what is kept of it in `.bench/`."""

    name: str
    config: synthetic.SyntheticModelConfig
    k: int

    @cached_property
    def model(self) -> synthetic.SyntheticModel:
        return synthetic.SyntheticModel(self.config)

    @cached_property
    def codes(self) -> list[Tensor]:
        path = self._path("codes.pt")
        if not path.exists():
            sample = self.model.activation_generator.sample
            torch.manual_seed(self.config.seed)
            torch.save([sample(BATCH).to_sparse() for _ in range(ROWS // BATCH)], path)
        return torch.load(path)

    def _path(self, ending: str) -> Path:
        folder = CACHE / f"planted-sae-lens-{version('sae-lens')}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{self.name}-{self.config.seed}-{ending}"

    def _batches(self) -> Iterator[Tensor]:
        features = self.model.feature_dict
        vectors, bias = features.feature_vectors.detach(), features.bias.detach()
        return (torch.sparse.addmm(bias, code, vectors) for code in self.codes)

    def _score(self, sae: Any) -> Score:
        torch.manual_seed(1000 + self.config.seed)
        result = synthetic.eval_sae_on_synthetic_data(
            sae, self.model.feature_dict, self.model.activation_generator, batch_size=4096
        )
        f1 = result.classification.f1_score
        return Score(result.mcc, f1, result.explained_variance, result.sae_l0)

    def hookline(self, architecture: str, from_truth: bool = False) -> Score:
        config = hl.SparseAutoencoderConfig(
            self.config.hidden_dim, LATENTS, architecture=architecture, k=self.k
        )
        options = {"start_from": self._truth(config)} if from_truth else {"config": config}
        rows = torch.cat(list(self._batches()))
        sae = hl.train_sae(rows, holdout=0, seed=self.config.seed, **options)
        return self._score(_AsSaelens(sae.directions, sae.encode, sae.decode, sae.eval))

    @torch.no_grad()
    def _truth(self, config: hl.SparseAutoencoderConfig) -> hl.SparseAutoencoder:
        """A latent for each of the commonest features, which come first."""
        features = self.model.feature_dict
        sae = hl.SparseAutoencoder(config, features.bias)
        sae.directions.copy_(features.feature_vectors[:LATENTS])
        sae.encoder.weight.copy_(sae.directions)
        if config.architecture != "topk":
            sae.threshold.fill_(0.5)
        return sae.eval()

    def saelens(self, architecture: str, rate: float) -> Score:
        path = self._path(f"{architecture}-{rate:g}.json")
        if not path.exists():
            path.write_text(json.dumps(self._score(self._train_saelens(architecture, rate))))
        return Score(*json.loads(path.read_text()))

    def _train_saelens(self, architecture: str, rate: float) -> Any:
        torch.manual_seed(self.config.seed)
        shape = {"d_in": self.config.hidden_dim, "d_sae": LATENTS}
        if architecture == "jumprelu":
            config = sae_lens.JumpReLUTrainingSAEConfig(
                **shape,
                jumprelu_sparsity_loss_mode="quadratic",
                target_l0=self.k,
                l0_coefficient=0.01,
                l0_warm_up_steps=100,
                decoder_init_norm=1.0,
                jumprelu_init_threshold=0.3,
                jumprelu_bandwidth=0.3,
            )
        elif architecture == "topk":
            config = sae_lens.TopKTrainingSAEConfig(**shape, k=self.k)
        else:
            config = sae_lens.BatchTopKTrainingSAEConfig(**shape, k=self.k)
        # With the default window of 1,000 steps, its auxiliary loss would never come into play.
        settings = SAETrainerConfig(
            ROWS,
            BATCH,
            lr=rate,
            lr_end=rate / 10,
            lr_decay_steps=ROWS // BATCH // 5,
            dead_feature_window=100,
        )
        sae = sae_lens.TrainingSAE.from_dict(config.to_dict())
        return SAETrainer(settings, sae, self._batches()).fit()
