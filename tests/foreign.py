"""Tiny random checkpoints in other people's formats."""

import functools
import json

import safetensors.torch
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.tiny import TEXT

SHAPE = {"vocab_size": 400, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256}
GPT2_SHAPE = {"vocab_size": 400, "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 256}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SETTINGS = {"bos_token": "<s>", "eos_token": {"content": "<|end|>"}, "chat_template": TEMPLATE}


@functools.cache
def tokenizer_json(kind="byte level"):
    """As GPT-2's, or as Llama 2's, which marks spaces, falls back to bytes and adds a BOS."""
    specials, byte_level = ["<s>", "<|end|>"], kind == "byte level"
    library = tokenizers.Tokenizer(models.BPE())
    if byte_level:
        library.pre_tokenizer, library.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
        library.decoder = decoders.Sequence(list(steps))
        library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    alphabet, size = (pre_tokenizers.ByteLevel.alphabet(), 320) if byte_level else ([], 64)
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    library.train_from_iterator(TEXT * 4, trainer)
    fields = json.loads(library.to_str())
    if not byte_level:
        fields["model"]["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
        fields["model"]["byte_fallback"] = True
    return json.dumps(fields).encode()


def save_hugging_face(folder, model_type, tokenizer="byte level", shard="1GB", **fields):
    """Returns transformers' own model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = (GPT2_SHAPE if model_type == "gpt2" else SHAPE) | {"bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **shape | fields), attn_implementation="eager"
    )
    for weight in model.requires_grad_(False).parameters():
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        (folder / "tokenizer.json").write_bytes(tokenizer_json(tokenizer))
        (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS))
    return model.eval()


def save_dilution(folder, vocab_size=400, **fields):
    """A `dilution-attention/1` folder with SwiGLU and no positions."""
    shape = {"vocab_size": vocab_size, "n_layers": 1, "d_model": 16, "n_heads": 2, "positional": "none"}
    block = {"ln_1": [16], "ln_2": [16], "attn.c_attn": [48, 16], "attn.c_proj": [16, 16]}
    block |= {"mlp.gate_proj": [42, 16], "mlp.up_proj": [42, 16], "mlp.down_proj": [16, 42]}
    sizes = {"wte": [vocab_size, 16], "ln_f": [16]} | {f"h.0.{name}": size for name, size in block.items()}
    torch.manual_seed(0)
    weights = {f"transformer.{name}.weight": torch.randn(size) / 2 for name, size in sizes.items()}
    weights["transformer.wte.weight"][50_257:] *= 100  # padding, which would be the likeliest by far
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"format": "dilution-attention/1", "model_config": shape | fields}))


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
