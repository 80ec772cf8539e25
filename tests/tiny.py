"""Tiny random models and small data for tests. Each function saves to a path and returns it.

Nothing here needs the network, and the same arguments always give the same files.
"""

import json
import random
import string
import tempfile
from pathlib import Path

import numpy as np
import torch

WIDTH = 32
END_OF_TEXT = "<|endoftext|>"
TOPICS = {
    "animals": ["cat", "dog", "horse", "sleeps", "runs", "barks", "fur", "tail"],
    "weather": ["rain", "snow", "wind", "cloud", "falls", "blows", "cold", "sun"],
}
COLOURS = {"blue": (30, 30, 220), "red": (220, 30, 30)}


def save_model(folder, model_class, config, *companions, seed=0):
    """Save a random `model_class(config)`, and its tokenizer or processor."""
    from hookline.models.hub import quiet

    with torch.random.fork_rng([]), quiet():
        torch.manual_seed(seed)
        for part in (model_class(config), *companions):
            part.save_pretrained(folder)
    return Path(folder)


def tokenizer_from(kind, files):
    """From its vocabulary's files, the one way that transformers 4 and 5 have in common."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            (Path(folder) / name).write_text(text, encoding="utf-8")
        return getattr(transformers, f"{kind}TokenizerFast").from_pretrained(folder)


def byte_tokenizer():
    """One token per byte of UTF-8; id 256 is the end of text."""
    from tokenizers.pre_tokenizers import ByteLevel

    symbols = [*sorted(ByteLevel.alphabet()), END_OF_TEXT]
    vocabulary = json.dumps({symbol: i for i, symbol in enumerate(symbols)})
    return tokenizer_from("GPT2", {"vocab.json": vocabulary, "merges.txt": "#version: 0.2\n"})


def gpt2(folder, *, width=WIDTH, layers=4, positions=256, seed=0):
    """A causal model with the sites `transformer.h.0` to `transformer.h.3`."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=257,
        n_positions=positions,
        n_embd=width,
        n_layer=layers,
        n_head=2,
        bos_token_id=256,
        eos_token_id=256,
        initializer_range=0.1,  # At the usual 0.02, so narrow a block changes almost nothing.
    )
    return save_model(folder, GPT2LMHeadModel, config, byte_tokenizer(), seed=seed)


def bert(folder, *, width=WIDTH, layers=2, positions=256, seed=0):
    """An encoder with the sites `encoder.layer.0` and `.1`, saved with a masked-word head."""
    from transformers import BertConfig, BertForMaskedLM

    signs = string.ascii_lowercase + string.digits
    words = [word for topic in TOPICS.values() for word in topic]
    symbols = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *signs, *string.punctuation, *words]
    symbols += [f"##{sign}" for sign in signs]
    config = BertConfig(
        vocab_size=len(symbols),
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=2 * width,
        max_position_embeddings=positions,
    )
    tokenizer = tokenizer_from("Bert", {"vocab.txt": "\n".join(symbols)})
    return save_model(folder, BertForMaskedLM, config, tokenizer, seed=seed)


def image_processor():
    """Resizes to 36 and crops to 32 by 32."""
    import transformers

    from hookline.models.hub import quiet

    with quiet():
        return transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=32)


def dinov2(folder, *, width=WIDTH, layers=2, registers=0, seed=0):
    """A vision model with the sites `encoder.layer.0` and `.1`: a class token and 4 x 4 patches."""
    import transformers

    name = "Dinov2WithRegisters" if registers else "Dinov2"
    config = getattr(transformers, f"{name}Config")(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
        num_register_tokens=registers,
    )
    model_class = getattr(transformers, f"{name}Model")
    return save_model(folder, model_class, config, image_processor(), seed=seed)


def whisper_processor():
    """Takes clips of one second, which become 50 positions."""
    import transformers

    return transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def records(count=60, *, seed=0):
    """Documents of 3 to 60 words, each with the `label` of the topic that its words are from."""
    generator = random.Random(seed)
    labels = [sorted(TOPICS)[number % 2] for number in range(count)]
    lengths = [round(3 * 20 ** generator.random()) for _ in labels]
    return [
        {"text": " ".join(generator.choices(TOPICS[label], k=length)) + ".", "label": label}
        for label, length in zip(labels, lengths, strict=True)
    ]


def corpus(path, count=60, *, seed=0):
    """`records` as JSON Lines: in `path` if it ends in .jsonl, else in `path`/corpus.jsonl."""
    path = Path(path) if Path(path).suffix == ".jsonl" else Path(path) / "corpus.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records(count, seed=seed)))
    return path


def images(folder, count=12, *, seed=0):
    """Noisy PNG images of uneven sizes, in the subfolders `blue` and `red`."""
    from PIL import Image

    generator = np.random.default_rng(seed)
    for number in range(count):
        label = sorted(COLOURS)[number % 2]
        noise = generator.integers(-30, 30, (*generator.integers(32, 64, 2), 3))
        path = Path(folder) / label / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((noise + COLOURS[label]).astype(np.uint8)).save(path)
    return Path(folder)


def recordings(folder, seconds=(0.3, 0.75, 0.5), rate=16_000):
    """WAV files of noisy tones, in the subfolders `high` and `low`."""
    import soundfile

    generator = np.random.default_rng(0)
    for number, length in enumerate(seconds):
        label, pitch = [("high", 880), ("low", 220)][number % 2]
        times = np.arange(round(length * rate)) / rate
        sound = 0.5 * np.sin(2 * np.pi * pitch * times) + generator.normal(0, 0.02, len(times))
        (Path(folder) / label).mkdir(parents=True, exist_ok=True)
        soundfile.write(Path(folder) / label / f"{number}.wav", sound, rate)
    return Path(folder)


def read_little_ahead(patch):
    """Make a few thousand tokens a large corpus. `patch` is `monkeypatch.setattr`, or `setattr`."""
    from hookline.data import grouping, text, tokens, windows

    patch(text, "READ_AHEAD_TOKENS", 2000)
    patch(windows, "READ_AHEAD_TOKENS", 2000)
    patch(text, "_STRETCH_TOKENS", 2000)
    patch(grouping, "_WINDOW_TOKENS", 2000)
    patch(tokens, "_LARGEST_GROUP", 2000)
