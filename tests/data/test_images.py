from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hookline.data import PatchViewer, open_data
from hookline.data.pictures import read_image, to_pixels
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs, load_model
from tests import tiny
from tests.data.batches import kept_in


def test_pixels_labels_and_special_tokens(dinov2, tmp_path):
    source = open_data(dinov2, tiny.images(tmp_path), batch_size=5)
    assert (len(source), source.samples, source.rows) == (3, 12, 12 * 16)
    assert torch.cat([batch.documents for batch in source]).tolist() == list(range(12))
    for batch in source:
        assert inputs.run(dinov2, batch)[0].shape[:2] == batch.mask.shape
        assert kept_in(batch).tolist() == [[False] * 3 + [True] * 16] * len(batch.documents)
        assert list(batch.exclude) == ["special"]
        for row, document in enumerate(batch.documents):
            path = Path(source.items[document])
            assert source.labels[batch.targets[row]] == path.parent.name
            with Image.open(path) as image:
                expected = dinov2.processor(images=image, return_tensors="pt").pixel_values[0]
            assert torch.equal(batch.kwargs["pixel_values"][row], expected)
    assert open_data(dinov2, tmp_path, keep_special=True).rows == 12 * 19
    assert open_data(dinov2, tmp_path / "red").labels is None


def test_the_limit_is_exact_and_draws_from_all_classes(dinov2, tmp_path):
    source = open_data(dinov2, tiny.images(tmp_path), tokens=90, batch_size=4)
    assert source.rows == sum(int(kept_in(batch).sum()) for batch in source) == 90
    assert {Path(item).parent.name for item in source.items} == {"blue", "red"}
    assert not source.exhausted
    assert open_data(dinov2, tmp_path, tokens=193).exhausted
    assert open_data(dinov2, tmp_path, tokens=90, whole_documents=True).rows == 96


def test_the_fingerprint_follows_the_images_and_not_the_folder(dinov2, tmp_path):
    same, moved, other = (
        open_data(dinov2, tiny.images(tmp_path / name, 2, seed=seed)).fingerprint
        for name, seed in [("a", 0), ("b", 0), ("c", 1)]
    )
    assert same == moved != other


def test_a_convolutional_model_has_no_positions(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    model_class = transformers.ResNetForImageClassification
    model = load_model(tiny.save_model(tmp_path / "m", model_class, config, tiny.image_processor()))
    source = open_data(model, tiny.images(tmp_path / "images", 3), batch_size=3)
    assert (source.rows, source[0].mask, source[0].exclude) == (3, None, {})
    assert inputs.run(model, source[0])[0].shape == (3, 8, 4, 4)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16", "I", "F"])
def test_any_mode_gives_the_same_greys(tmp_path, mode):
    greys = np.array([[0, 51], [102, 255]], dtype=np.uint8)
    deep = {
        "I;16": greys * np.uint16(257),
        "I": greys * np.int32(257),
        "F": greys / np.float32(255),
    }
    image = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(greys).convert(mode)
    image.save(tmp_path / "a.tiff")
    assert np.array_equal(read_image(tmp_path / "a.tiff"), np.dstack([greys] * 3))


def test_an_image_three_pixels_high_is_not_taken_for_channels(dinov2, tmp_path):
    for name, size in [("a.png", (40, 40)), ("b.png", (40, 3)), ("c.png", (1, 1))]:
        Image.new("RGB", size, "red").save(tmp_path / name)
    pixels = open_data(dinov2, tmp_path)[0].kwargs["pixel_values"]
    assert torch.equal(pixels, pixels[:1].expand_as(pixels))


def test_exif_orientation(tmp_path):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to show it.
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), np.rot90(pixels, -1))


def test_a_box_is_the_patch_that_its_position_saw(dinov2, tmp_path):
    source = open_data(dinov2, tiny.images(tmp_path, 1))
    viewer = PatchViewer(dinov2.name, dinov2.revision, source.options)
    pixels = source[0].kwargs["pixel_values"]
    shown = torch.tensor(np.array(viewer.image(source.items[0]))) / 255
    mean, std = map(torch.tensor, (dinov2.processor.image_mean, dinov2.processor.image_std))
    torch.testing.assert_close((shown - mean) / std, pixels[0].permute(1, 2, 0), atol=1e-5, rtol=0)

    assert viewer.box(2) is None
    left, top, right, bottom = viewer.box(9)
    painted = pixels.clone()
    painted[..., top:bottom, left:right] = 5
    before, after = dinov2.module.embeddings(torch.cat([pixels, painted]))
    assert ((before - after).abs().amax(-1) > 1e-4).nonzero().tolist() == [[9]]


def test_a_processor_that_was_given_is_kept_for_the_report(dinov2, tmp_path):
    processor = type(tiny.image_processor())(size={"shortest_edge": 64}, crop_size=32)
    source = open_data(load_model(dinov2, tokenizer=processor), tiny.images(tmp_path, 1))
    shown = PatchViewer("a model that has no files", None, source.options).image(source.items[0])
    seen = to_pixels(processor, source.items[0], do_rescale=False, do_normalize=False)
    assert np.array_equal(shown, seen.permute(1, 2, 0))


def test_mistakes(dinov2, gpt2, tmp_path):
    tiny.images(tmp_path, 4)
    with pytest.raises(InputError, match="Give a folder"):
        open_data(dinov2)
    with pytest.raises(InputError, match="no columns"):
        open_data(dinov2, tmp_path, label_column="label")
    with pytest.raises(InputError, match="no text files"):
        open_data(gpt2, tmp_path)
    broken = tmp_path / "red" / "003.png"
    loose = broken.rename(tmp_path / "loose.png")
    with pytest.raises(InputError, match=r"loose\.png has no label"):
        open_data(dinov2, tmp_path)
    broken.write_bytes(loose.read_bytes()[:500])
    loose.rename(tmp_path / "loose.bak")
    with (
        pytest.warns(HooklineWarning, match=r"loose\.bak"),
        pytest.raises(InputError, match=r"Cannot read the image .*003\.png"),
    ):
        open_data(dinov2, tmp_path)
