"""Small chat templates, and a tiny model that has their turn markers."""

import random

import torch

from tests import tiny

_OPENING = "{% for m in messages %}{{ '<turn>' + m.role + '\\n' }}"
_CLOSING = "{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
PLAIN = "{{ bos_token }}" + _OPENING + "{{ m.content | trim + '<end>' }}" + _CLOSING
# Its tag leaves out the closing marker, so that following the tag shows.
TAGGED = (
    "{{ bos_token }}" + _OPENING + "{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}{{ '<end>' }}" + _CLOSING
)
# As reasoning models do, it drops the thoughts of all but the last turn.
REWRITING = (
    "{{ bos_token }}" + _OPENING + "{{ m.content if loop.last else m.content.split('</t>')[-1] }}"
    "{{ '<end>' }}" + _CLOSING
)


def tokenizer(template=PLAIN):
    """A token for each byte, a BOS that it adds to any text, and two turn markers."""
    from tokenizers.processors import TemplateProcessing

    made = tiny.byte_tokenizer()
    made.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<turn>", "<end>"]})
    start = [("<s>", made.bos_token_id)]
    made.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=start)
    made.chat_template = template
    return made


def model(seed=0):
    """In memory only, with the sites `transformer.h.0` and `.1`."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 260, "n_positions": 256, "n_embd": tiny.WIDTH, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=257, eos_token_id=256, initializer_range=0.1)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return GPT2LMHeadModel(config).eval()


def chat(*texts):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(texts)]


def chats(count):
    """The user talks of animals, and the assistant of the weather."""
    generator = random.Random(0)

    def say(topic):
        return " ".join(generator.choices(tiny.TOPICS[topic], k=generator.randint(2, 6)))

    return [chat(*map(say, ["animals", "weather"] * (1 + n % 2))) for n in range(count)]
