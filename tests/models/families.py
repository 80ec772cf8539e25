"""Tiny random models of many families, in memory."""

import pytest
import torch
import transformers

from hookline.models.hub import quiet

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
IDS = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
TEXT = {**SIZES, **IDS}
GROUPED = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
VISION = {**SIZES, "image_size": 32, "patch_size": 8}
TOWERS = {"text_config": {**TEXT, "max_position_embeddings": 32}, "vision_config": VISION}
HALVES = {
    **IDS,
    "d_model": 16,
    "decoder_start_token_id": 256,
    **{f"{half}_layers": 3 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 24 for half in ("encoder", "decoder")},
}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2}
T5 = {**IDS, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 3, "num_heads": 2}

SETTINGS = {
    "GPT2LMHeadModel": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": GROUPED,
    "Qwen3ForCausalLM": GROUPED,
    "Gemma2ForCausalLM": GROUPED,
    "OPTForCausalLM": {**TEXT, "ffn_dim": 24, "word_embed_proj_dim": 16},
    "MambaForCausalLM": {**TEXT, "state_size": 4},
    "MixtralForCausalLM": {**EXPERTS, "num_local_experts": 4},
    "Qwen3MoeForCausalLM": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 8},
    "Gemma3nForCausalLM": {
        **GROUPED,
        "vocab_size_per_layer_input": 257,
        "hidden_size_per_layer_input": 4,
        "laurel_rank": 4,
        "num_kv_shared_layers": 0,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "activation_sparsity_pattern": [0.0] * 3,
    },
    # Their vision sides are the larger, which must not draw the default site there.
    "Gemma3ForConditionalGeneration": {
        "text_config": GROUPED,
        "vision_config": {**VISION, "num_hidden_layers": 5},
        "mm_tokens_per_image": 4,
    },
    "Mistral3ForConditionalGeneration": {
        "text_config": {**GROUPED, "model_type": "mistral", "tie_word_embeddings": False},
        "vision_config": {**VISION, "model_type": "pixtral", "num_hidden_layers": 5, "head_dim": 8},
        "tie_word_embeddings": False,
    },
    "Qwen3_5ForConditionalGeneration": {
        "text_config": {
            **GROUPED,
            "layer_types": ["linear_attention", "full_attention", "full_attention"],
            "linear_key_head_dim": 4,
            "linear_value_head_dim": 4,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
        "vision_config": {**SIZES, "depth": 1, "num_heads": 2, "out_hidden_size": 16},
        "tie_word_embeddings": False,
    },
    "BertForSequenceClassification": TEXT,
    "ModernBertForMaskedLM": {**TEXT, "cls_token_id": 256, "sep_token_id": 256},
    "T5ForConditionalGeneration": {**T5, "num_decoder_layers": 4, "decoder_start_token_id": 256},
    "T5EncoderModel": T5,
    "BartForConditionalGeneration": HALVES,
    "CLIPModel": TOWERS,
    "SiglipModel": TOWERS,
    "ViTForImageClassification": VISION,
    "WhisperForConditionalGeneration": {
        **HALVES,
        "num_mel_bins": 8,
        "max_source_positions": 50,
        "begin_suppress_tokens": None,
    },
    "Wav2Vec2ForCTC": {
        **SIZES,
        "conv_dim": [8] * 7,
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    },
}


def build(name, **changes):
    """A random model of the transformers class `name`, in eval mode."""
    if not hasattr(transformers, name):
        pytest.skip(f"This version of transformers has no {name}.")
    with quiet():
        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(**SETTINGS[name] | changes)).eval()


def save(folder, *parts):
    with quiet():
        for part in parts:
            part.save_pretrained(folder)
    return folder


def hooked(model, path, call):
    """What a plain forward hook sees at `path` during `call()`."""
    seen = []
    with (
        model.get_submodule(path).register_forward_hook(lambda _, __, output: seen.append(output)),
        torch.no_grad(),
        quiet(),
    ):
        call()
    return seen[0][0] if isinstance(seen[0], tuple) else seen[0]


def build_causal(family, **changes):
    """A random language model of this `model_type`, with weights large enough to matter."""
    with quiet():
        config = transformers.AutoConfig.for_model(
            family, **GROUPED, initializer_range=0.3, **changes
        )
        return transformers.AutoModelForCausalLM.from_config(config).eval()
