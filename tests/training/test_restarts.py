"""Coders that know every planted feature but one, and have a latent to spare for it."""

import pytest
import torch
from torch.nn.functional import normalize

import hookline as hl
from hookline.coders.config import TranscoderConfig
from hookline.training.rows import Pair
from tests.training import planted

FEATURES, SPARE, BATCH, EVERY = 24, 5, 256, 8
TRUTH = torch.eye(FEATURES, 32)
OTHERS = torch.arange(FEATURES) != SPARE


def codes(count):
    """Each row has two features. Latent `SPARE`'s is the rarest."""
    generator = torch.Generator().manual_seed(0)
    chances = torch.ones(count, FEATURES).index_fill_(1, torch.tensor(SPARE), 0.3)
    chosen = chances.multinomial(2, generator=generator)
    return torch.zeros(count, FEATURES).scatter_(1, chosen, 1.0)


def knowing(architecture="topk", writes=None, **tuning):
    """A step whose coder is exact and hardly learns, and the rows of its first round."""
    code, config = codes(EVERY * BATCH), planted.config(architecture, FEATURES, k=2)
    x, y = code @ TRUTH, None if writes is None else code @ writes
    if writes is not None:
        config = TranscoderConfig(32, FEATURES, architecture="topk", k=2, n_output_features=48)
    tuning = hl.Tuning(restart_every=EVERY, whiten=False, **tuning)
    step = planted.started(config, x, y, tuning=tuning, batch_size=BATCH, learning_rate=1e-9)
    state = step.blocks[0].state
    for units in (state.inputs, state.targets):
        units.mean.zero_()
        units.scale.fill_(1)
    state.encoder.value.copy_(TRUTH)
    state.decoder.value.copy_(TRUTH if writes is None else writes)
    state.vectors["bias"].value.fill_(-0.01)
    if "threshold" in state.vectors:
        state.vectors["threshold"].value.fill_(0.2)
    return step, Pair(x, x if y is None else y)


def one_round(step, rows):
    for number, pair in enumerate(zip(*(part.split(BATCH) for part in rows), strict=True), 1):
        step.schedule(number)
        step(Pair(*pair), [BATCH])
        step.restart_latents(number)


def kill_spare(state):
    state.vectors["bias"].value[SPARE] = -100
    state.decoder.value[SPARE] = torch.eye(state.decoder.value.shape[1])[-1]


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "jumprelu", "relu"])
def test_a_dead_latent_takes_the_missing_feature_and_no_other_moves(architecture):
    step, rows = knowing(architecture)
    state = step.blocks[0].state
    kill_spare(state)
    state.lengths[SPARE] = 7
    one_round(step, rows)
    torch.testing.assert_close(state.decoder.value, TRUTH, atol=0.03, rtol=0)
    torch.testing.assert_close(state.encoder.value, TRUTH, atol=0.03, rtol=0)
    assert state.vectors["bias"].value[SPARE] == pytest.approx(-0.01, abs=1e-4)
    assert (state.idle[SPARE], state.lengths[SPARE]) == (0, 1)
    assert not state.encoder.first[SPARE].any()
    assert (state.encoder.second[SPARE] > 0).all()


def test_a_copy_of_a_common_feature_makes_way_though_it_is_busy():
    step, rows = knowing()
    state = step.blocks[0].state
    state.decoder.value[SPARE] = TRUTH[0]
    state.encoder.value[0], state.encoder.value[SPARE] = 0.55 * TRUTH[0], 0.45 * TRUTH[0]
    one_round(step, rows)
    assert state.decoder.value[SPARE] @ TRUTH[SPARE] > 0.99
    torch.testing.assert_close(state.decoder.value[OTHERS], TRUTH[OTHERS], atol=1e-4, rtol=0)


def test_two_dead_latents_never_take_the_same_feature():
    step, (x, _) = knowing()
    kill_spare(step.blocks[0].state)
    x[:, 0] = 0
    one_round(step, Pair(x, x))
    assert (step.blocks[0].state.decoder.value @ TRUTH[SPARE] > 0.6).sum() == 1


def test_noise_displaces_no_latent_that_has_a_feature():
    step, (x, _) = knowing()
    x = x + 0.1 * torch.randn(x.shape, generator=torch.Generator().manual_seed(1))
    one_round(step, Pair(x, x))
    torch.testing.assert_close(step.blocks[0].state.decoder.value, TRUTH, atol=1e-4, rtol=0)


def test_a_transcoder_reads_the_feature_in_its_input_and_writes_it_in_its_target():
    writes = normalize(torch.randn(FEATURES, 48, generator=torch.Generator().manual_seed(1)))
    step, rows = knowing(writes=writes)
    kill_spare(step.blocks[0].state)
    step.blocks[0].state.encoder.value[SPARE] = TRUTH[0]
    one_round(step, rows)
    assert step.blocks[0].state.decoder.value[SPARE] @ writes[SPARE] > 0.99
    assert normalize(step.blocks[0].state.encoder.value)[SPARE] @ TRUTH[SPARE] > 0.85


@pytest.mark.parametrize(
    "tuning", [{"restarts": False}, {"restart_until": 0.05}, {"freeze_decoder": True}]
)
def test_restarts_can_be_kept_from_happening(tuning):
    step, rows = knowing(**tuning)
    kill_spare(step.blocks[0].state)
    one_round(step, rows)
    assert step.blocks[0].state.vectors["bias"].value[SPARE] == -100


def test_no_latent_is_judged_before_its_usage_is_known():
    step, rows = knowing()
    kill_spare(step.blocks[0].state)
    step(Pair(rows.inputs[:BATCH], rows.inputs[:BATCH]), [BATCH])
    step.blocks[0].state.misses[1:] = step.blocks[0].state.misses[0].clone()
    step.restart_latents(EVERY)
    assert step.blocks[0].state.vectors["bias"].value[SPARE] == -100


def test_a_frozen_decoder_keeps_its_directions_while_the_encoder_learns():
    x, tuning = planted.rows(500), hl.Tuning(freeze_decoder=True, start="random")
    short, long = (
        hl.train_sae(x, config=planted.config(), rows=rows, tuning=tuning) for rows in (64, 3000)
    )
    torch.testing.assert_close(short.directions, long.directions)
    assert planted.fvu(long, x) < planted.fvu(short, x)
    with pytest.raises(hl.HooklineError, match="would change a frozen decoder"):
        hl.Tuning(freeze_decoder=True, restarts=True)
