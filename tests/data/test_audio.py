from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

from hookline.data import open_data
from hookline.errors import HooklineWarning, InputError
from hookline.models import load_model
from tests import tiny
from tests.data.batches import kept_in
from tests.models.families import build


@pytest.fixture(scope="module")
def whisper():
    """Its clips last one second, and have 50 frames."""
    return load_model(build("WhisperForConditionalGeneration"), tokenizer=tiny.whisper_processor())


@pytest.fixture(scope="module")
def wav2vec():
    """Its input is the sound itself."""
    processor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    return load_model(build("Wav2Vec2ForCTC"), tokenizer=processor)


def test_long_recordings_are_cut_and_padding_gives_no_rows(whisper, tmp_path):
    source = open_data(whisper, tiny.recordings(tmp_path, [2.5, 0.2]), batch_size=9)
    [batch] = source
    assert (source.samples, source.rows, source.labels) == (4, 135, ["high", "low"])
    assert kept_in(batch).sum(1).tolist() == [50, 50, 25, 10]
    assert batch.documents.tolist() == batch.targets.tolist() == [0, 0, 0, 1]
    end = soundfile.read(source.items[0])[0][32_000:]
    expected = whisper.processor(end, sampling_rate=16_000, return_tensors="pt").input_features[0]
    torch.testing.assert_close(batch.kwargs["input_features"][2], expected)
    with pytest.warns(HooklineWarning, match="several rows"):
        open_data(whisper, tmp_path, whole_documents=True)


def test_the_limit_is_exact_and_draws_from_all_classes(whisper, tmp_path):
    source = open_data(whisper, tiny.recordings(tmp_path, [0.2] * 12), tokens=55, batch_size=4)
    assert source.rows == sum(int(kept_in(batch).sum()) for batch in source) == 55
    assert {Path(item).parent.name for item in source.items} == {"high", "low"}
    assert not source.exhausted
    assert open_data(whisper, tmp_path, tokens=121).exhausted


@pytest.mark.parametrize(
    ("name", "rate"), [("a.wav", 8_000), ("a.flac", 44_100), ("a.ogg", 48_000), ("a.mp3", 22_050)]
)
def test_any_rate_format_and_channels_give_the_same_sound(wav2vec, tmp_path, name, rate):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / name, np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1), rate)
    [sound] = open_data(wav2vec, tmp_path)[0].kwargs["input_values"]
    np.testing.assert_allclose(sound[800:-800], tone(16_000)[800:-800], atol=0.03)


def test_a_later_clip_of_an_mp3_starts_cleanly(whisper, tmp_path):
    sound = np.random.default_rng(0).normal(0, 0.1, 48_000)
    soundfile.write(tmp_path / "a.mp3", sound, 16_000)
    last = soundfile.read(tmp_path / "a.mp3")[0][32_000:]
    expected = whisper.processor(last, sampling_rate=16_000, return_tensors="pt").input_features[0]
    found = open_data(whisper, tmp_path, batch_size=1)[2].kwargs["input_features"][0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_mistakes(wav2vec, tmp_path):
    file = tmp_path / "a.wav"
    for sound, message in [
        (np.zeros(100), "less than one frame"),
        (np.zeros(0), "less than one frame"),
        (np.full(800, np.nan), r"a\.wav: it holds NaN"),
    ]:
        soundfile.write(file, sound, 16_000, subtype="FLOAT")
        with pytest.raises(InputError, match=message):
            open_data(wav2vec, tmp_path)
    file.write_text("not sound")
    with pytest.raises(InputError, match=r"Cannot read the recording .*a\.wav"):
        open_data(wav2vec, tmp_path)
