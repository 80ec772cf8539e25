"""sparsify's and SAELens's TopK coders, each stepped as its own trainer steps it."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Peer(NamedTuple):
    step: Callable[..., object]
    """Takes a batch, and a transcoder's also takes its targets."""
    run: Callable[[Tensor], tuple[Tensor, Tensor]]
    """The latents that fired, and the reconstruction."""


def sparsify(
    first_batch: Tensor,
    latents: int,
    k: int,
    steps: int,
    optimizer: str,
    rate: float,
    first_targets: Tensor | None = None,
    skip: bool = False,
) -> Peer:
    """Its trainer also runs a language model, so the update is repeated here, call for call.

    `optimizer` is "signum", its default, or "adam" with its linear decay and no warm-up. With
    `first_targets` it is a transcoder.
    """
    if first_batch.is_cpu:
        # It would use Triton wherever that is installed, as it is here for the kernels' tests.
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    from schedulefree import ScheduleFreeWrapper
    from sparsify import SparseCoder, SparseCoderConfig
    from sparsify.sign_sgd import SignSGD

    transcode = first_targets is not None
    config = SparseCoderConfig(num_latents=latents, k=k, transcode=transcode, skip_connection=skip)
    sae = SparseCoder(first_batch.shape[1], config, first_batch.device)
    sae.b_dec.data = (first_targets if transcode else first_batch).mean(0)
    if transcode:
        sae.encoder.bias.data = -first_batch.mean(0) @ sae.encoder.weight.data.T
    if optimizer == "adam":
        descent = torch.optim.Adam(sae.parameters(), rate)
        schedules = [torch.optim.lr_scheduler.LinearLR(descent, 1, 0, steps)]
    else:
        descent = ScheduleFreeWrapper(SignSGD(sae.parameters(), rate), momentum=0.95)
        descent.train()
        schedules = []

    def step(batch: Tensor, targets: Tensor | None = None) -> None:
        if not transcode:
            sae.set_decoder_norm_to_unit_norm()
        sae(batch, targets).fvu.backward()
        if not transcode:
            sae.remove_gradient_parallel_to_decoder_directions()
        descent.step()
        descent.zero_grad()
        for schedule in schedules:
            schedule.step()

    def run(batch: Tensor) -> tuple[Tensor, Tensor]:
        if optimizer == "signum":
            descent.eval()
        output = sae(batch)
        return output.latent_indices[output.latent_acts > 0], output.sae_out

    return Peer(step, run)


def saelens(
    first_batch: Tensor, latents: int, k: int, steps: int, sparse: bool, rate: float
) -> Peer:
    """Its own trainer's step, with the rate decaying over the last fifth of the run."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    n_rows, width = first_batch.shape
    sae = TopKTrainingSAE(
        TopKTrainingSAEConfig(d_in=width, d_sae=latents, k=k, use_sparse_activations=sparse)
    )
    settings = SAETrainerConfig(
        steps * n_rows, n_rows, lr=rate, lr_end=rate / 10, lr_decay_steps=steps // 5
    )
    trainer = SAETrainer(settings, sae, iter(()))

    def step(batch: Tensor) -> None:
        trainer.step(batch)
        trainer.n_training_steps += 1

    def run(batch: Tensor) -> tuple[Tensor, Tensor]:
        code = sae.encode(batch)
        return code.to_dense().nonzero()[:, 1], sae.decode(code)

    return Peer(step, run)
