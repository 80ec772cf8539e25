"""Data that is known to be sparse: each row is a few of a dictionary's directions."""

import torch

import hookline as hl


def dictionary(width=32, latents=64):
    return torch.nn.functional.normalize(
        torch.randn(latents, width, generator=torch.Generator().manual_seed(1))
    )


def rows(count, width=32, latents=64, k=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.rand(count, latents, generator=generator).topk(k).indices
    sizes = torch.rand(count, k, generator=generator) + 0.5
    return torch.zeros(count, latents).scatter_(1, chosen, sizes) @ dictionary(width, latents)


def store(path, **columns):
    with hl.StoreWriter(path) as writer:
        writer.append(columns)
    return hl.open_store(path)


def config(architecture="topk", latents=64, k=3, **options):
    return hl.SparseAutoencoderConfig(32, latents, architecture=architecture, k=k, **options)


def recovery(directions):
    """The mean, over the planted directions, of the best cosine with a learned one."""
    return float((dictionary() @ directions.detach().T).amax(1).mean())


@torch.no_grad()
def fvu(sae, x):
    return float((sae(x).decoded_activations - x).square().sum() / (x - x.mean(0)).square().sum())


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), rtol=tolerance, atol=tolerance
    )
