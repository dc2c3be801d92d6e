"""Tiny random models of many architectures, and tiny tokenizers to go with them."""

import dataclasses
import random
from functools import cache
from weakref import WeakSet

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from batchicl import AutoBatchICL
from batchicl.aggregators import AttentionAggregator

VOCABULARY = 384
WINDOW = 8
TEXTS = [
    "The parcel came two days late.",
    "Lovely staff!",
    "I was charged twice for one order, and nobody answers my mail.",
    "Works well.",
    "How do I change my address?",
    "Broken on arrival",
    "Where is my refund?",
]
# Uneven classes, labels of several tokens, and one label that begins another.
LABELS = ["refund status", "praise", "refund", "praise", "question", "refund", "refund status"]
QUERIES = ["Thanks a lot.", "My card was charged but the order is missing from my account.", "", "Is it late?"]

SMALL = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "decoder_ffn_dim", "dff", "intermediate_size_mlp"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["attention_heads", "num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_seq_len"], 512),
    **dict.fromkeys(["sliding_window", "window_size", "attention_window_size", "attention_chunk_size"], WINDOW),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"], 4),
    "is_decoder": True,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 2}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
GEMMA_4 = MIXED | {"global_head_dim": 16, "num_kv_shared_layers": 2}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}

# name: (the route that it should get, its settings). The model type is the name up to any "+".
ARCHITECTURES = {
    "bart": ("cached", {"is_encoder_decoder": False}),
    "bloom": ("cached", {}),
    "codegen": ("packed", {}),
    "cohere": ("packed", {}),
    "cohere2": ("packed", MIXED),
    "deepseek_v3": ("packed", {"num_key_value_heads": 4, "head_dim": 4}),
    "exaone4": ("packed", MIXED),
    "falcon": ("packed", {}),
    "falcon+alibi": ("cached", {"alibi": True, "parallel_attn": False, "multi_query": False}),
    "falcon_mamba": ("plain", {}),
    "gemma": ("packed", {}),
    "gemma2": ("packed", {}),
    "gemma3_text": ("packed", MIXED),
    "gemma3n_text": (
        "packed",
        MIXED
        | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
        | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    ),
    "gemma4_text": ("packed", GEMMA_4 | PER_LAYER_INPUTS),
    "gemma4_text+moe": (
        "packed",
        MIXED
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "top_k_experts": 2},
    ),
    "gemma4_unified_text": ("packed", GEMMA_4),
    "glm4": ("packed", {}),
    "gpt2": ("packed", {}),
    "gpt_bigcode": ("packed", {}),
    "gpt_neo": ("cached", {"attention_types": [[["global", "local"], 2]]}),
    "gpt_neox": ("packed", {}),
    "gpt_oss": ("packed", {}),
    "gptj": ("packed", {}),
    "granite": ("packed", {"logits_scaling": 3.0, "residual_multiplier": 0.5}),
    "jamba": ("plain", {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}),
    "lfm2": ("cached", {"layer_types": ["conv", "full_attention"] * 2}),
    "llama": ("packed", {}),
    "llama+dynamic": ("packed", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}),
    "llama+eager": ("packed", {"attn_implementation": "eager"}),
    "llama4_text": ("cached", {}),
    "mamba": ("plain", {}),
    "ministral": ("packed", MIXED),
    "mistral": ("packed", {}),
    "mixtral": ("packed", {}),
    "mpt": ("cached", {}),
    "olmo2": ("packed", {}),
    "olmo3": ("packed", {}),
    "openai-gpt": ("plain", {}),
    "opt": ("packed", {}),
    "phi": ("packed", {}),
    # Its switch lies among the tests' prompt lengths.
    "phi3+longrope": ("packed", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 48}),
    "phimoe": ("packed", {}),
    "qwen2": ("packed", QWEN_WINDOW),
    "qwen3": ("packed", QWEN_WINDOW),
    "qwen3_5_text": ("cached", {}),
    "qwen3_moe": ("packed", QWEN_WINDOW),
    "qwen3_next": ("cached", {}),
    "recurrent_gemma": ("plain", {"lru_width": 32}),
    "roberta": ("cached", {}),
    "rwkv": ("plain", {}),
    "smollm3": ("packed", MIXED | {"use_sliding_window": True}),
    "stablelm": ("packed", {}),
    "starcoder2": ("packed", {}),
}

# One for each way of running: rotary and learned positions, a sliding window, ALiBi, a hybrid, and a recurrent model.
QUICK = ("llama", "gpt2", "gemma2", "bloom", "lfm2", "mamba")


def architectures(names=ARCHITECTURES):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


def tiny_config(name, **changes):
    config_class = CONFIG_MAPPING[name.partition("+")[0]]
    known = {field.name for field in dataclasses.fields(config_class)}
    settings = {key: value for key, value in SMALL.items() if key in known}
    return config_class(**settings | ARCHITECTURES.get(name, (None, {}))[1] | changes)


def tiny_model(name="llama", **changes):
    torch.manual_seed(0)
    return _widened(AutoModelForCausalLM.from_config(tiny_config(name, **changes), dtype=torch.float32).eval())


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


QWEN_TOWER = {"depth": 1, "out_hidden_size": 32}
# type: (the route that it should get, its text model, that model's settings, its tower's type, the tower's settings)
WITH_TOWERS = {
    "gemma3": ("packed", "gemma3_text", {}, "siglip_vision_model", {"image_size": 32, "patch_size": 2}),
    "gemma4": ("packed", "gemma4_text", {}, "gemma4_vision", {"position_embedding_size": 16}),
    "lfm2_vl": ("cached", "lfm2", {}, "siglip2_vision_model", {}),
    "mistral3": ("packed", "ministral3", {"sliding_window": None}, "pixtral", {"image_size": 32}),
    "qwen2_5_vl": ("packed", "qwen2_5_vl_text", _mrope(2, 1, 1), "qwen2_5_vl_vision", QWEN_TOWER),
    "qwen2_vl": ("packed", "qwen2_vl_text", _mrope(2, 1, 1), "qwen2_vl_vision", {"depth": 1, "embed_dim": 32}),
    "qwen3_5": ("cached", "qwen3_5_text", {}, "qwen3_5_vision", QWEN_TOWER),
    "qwen3_vl": ("packed", "qwen3_vl_text", _mrope(2, 1, 1), "qwen3_vl_vision", QWEN_TOWER),
}


def tiny_with_tower(name):
    """The whole class of a checkpoint that also reads images."""
    _, text, text_settings, tower, tower_settings = WITH_TOWERS[name]
    parts = {"text_config": tiny_config(text, **text_settings), "vision_config": tiny_config(tower, **tower_settings)}
    config = CONFIG_MAPPING[name](**{key: part.to_dict() for key, part in parts.items()})
    torch.manual_seed(0)
    return _widened(AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval())


def write_checkpoint(lm, folder):
    lm.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def _widened(model):
    # With the default, narrow weights, even a wrong mask or position barely moves the output.
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=0.2)
    return model


@cache
def tiny_tokenizer(bos=False, chat_template=None):
    """Byte-level BPE with no pad token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<s>", "<|turn|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    frame = "Classify the text. Options: praise, question, refund.\n\nText: a\nLabel: refund status\n\n"
    tokenizer.train_from_iterator([*TEXTS, *[frame] * 5], trainer)
    if bos:
        specials = [("<s>", 1), ("<|endoftext|>", 0)]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A <|endoftext|>", special_tokens=specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", bos_token="<s>", chat_template=chat_template
    )


USUAL_MODELS = WeakSet()
"""The models of the `lm` fixture, for which `wrap` need not try the routes again."""


def wrap(lm=None, aggregator="mean", tokenizer=None, **options):
    model = AutoBatchICL(lm or tiny_model(), tokenizer or tiny_tokenizer(), aggregator, progress=False, **options)
    if (lm is None or lm in USUAL_MODELS) and not options:
        model.engine.take_trials(**usual_trials())
    return model


@cache
def usual_trials():
    """The routes' trials take as long as a small test, and give the same for every copy of the usual model."""
    return wrap(tiny_model()).engine.trials()


def trained_attention(**options):
    """Stands for a trained one: no weight is at its starting value, and it is bound to its LM."""
    torch.manual_seed(0)
    aggregator = AttentionAggregator(**{"hidden_size": 32, "rank": 8, "strength": 1.0} | options)
    torch.nn.init.normal_(aggregator.output.weight, std=0.3)
    return aggregator


def with_lora(lm):
    """An adapter that changes the LM's output."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(lm, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))


CODES = {"billing": "invoice charged", "login": "password reset", "shipping": "parcel courier"}


def words(seed, count):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghilmnoprstu", k=5)) for _ in range(count))


def coded(count, start=0):
    """Texts and labels that even a random LM's reader can learn, from their words."""
    labels = [list(CODES)[n % 3] for n in range(count)]
    return [f"{words(start + n, 1)} {CODES[label]}" for n, label in enumerate(labels)], labels


def varied(count):
    """Unlabelled texts of the `coded` classes, which differ too much to count as near copies."""
    return [f"{words(f'file {row}', 8)} {text}" for row, text in enumerate(coded(count, 100)[0])]


def coded_sets(count, start=0):
    labels = [[label for bit, label in enumerate(CODES) if n >> bit & 1] for n in range(count)]
    return [" ".join([words(start + n, 1), *map(CODES.get, own)]) for n, own in enumerate(labels)], labels


def tagged(count, start=0):
    """Texts and spans that even a random LM's tagger can learn, from their words and shapes."""
    texts, spans = [], []
    for n in range(start, start + count):
        city, price = words(n, 1).title(), f"${n * 7 % 90 + 3}.{n % 9}5"
        texts.append(text := f"{('Fly', 'We go', 'Ride')[n % 3]} to {city} for {price} now")
        spans.append(
            [
                {"start": text.index(part), "end": text.index(part) + len(part), "label": label}
                for part, label in ((city, "city"), (price, "price"))
            ]
        )
    return texts, spans


HEADINGS = ["--- Details ---", "On my last invoice:", "From: London\nTo: Paris", "-" * 10, "## Problem", "Description:"]
