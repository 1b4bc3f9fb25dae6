"""The models that tests use: one real, and small random ones that `transformers` saves."""

import shutil

from tailrace.checkpoints.locate import locate

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "What is the capital of France?"}]


def save_random(folder, *, dtype="float32", shard="1GB", vocabulary=49152, seed=0, **config):
    """Returns the model in f32, with the values that were saved. It has the real tokeniser."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    shape = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    }
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **shape | config)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:  # Ones would hide a norm that is left out.
                weight.uniform_(0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(REAL) / name, folder / name)
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def oracle_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
