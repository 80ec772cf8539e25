import pytest
import torch
from torch.nn.functional import normalize

from hookline.kernels.torch_backend import TorchKernels
from hookline.training.scaling import Scaling
from hookline.training.starting import first_directions


def test_rare_kinds_of_row_get_a_latent_beside_a_common_one():
    kinds = torch.randn(200, 256)
    # Half of all rows are of one kind, which a plain draw would give half of the latents.
    which = torch.cat([torch.zeros(2000, dtype=torch.int64), torch.randint(200, (2000,))])
    sample = kinds[which] + 0.05 * torch.randn(4000, 256)
    scaling, kernels = Scaling.fit(sample, "x"), TorchKernels()
    directions = first_directions(sample, scaling, 128, 0, kernels)
    nearest = (directions @ normalize(scaling.whiten(scaling.targets(kinds), kernels)).T).argmax(1)
    assert (nearest == 0).sum() < 16
    assert len(nearest.unique()) > 100


@pytest.mark.parametrize("latents", [1, 7, 40, 500])
def test_any_number_of_latents_start_apart_at_unit_norm(latents):
    sample = torch.randn(50, 16)
    directions = first_directions(sample, Scaling.fit(sample, "x"), latents, 0, TorchKernels())
    torch.testing.assert_close(directions.norm(dim=1), torch.ones(latents))
    assert len(directions.unique(dim=0)) == latents
