"""Seeded float32 state dicts of the smallest models that the hosts detect."""

import json

import torch

from .reference import block_layers


class Builder:
    def __init__(self, seed=0):
        self.state = {}
        self.generator = torch.Generator().manual_seed(seed)

    def tensor(self, key, *shape, std=1.0, mean=0.0):
        self.state[key] = torch.randn(*shape, generator=self.generator) * std + mean

    def linear(self, name, outputs, inputs, bias=True):
        self.tensor(f"{name}.weight", outputs, inputs, std=inputs**-0.5)
        if bias:
            self.tensor(f"{name}.bias", outputs, std=0.02)

    def norm(self, key, width):
        self.tensor(key, width, std=0.05, mean=1.0)

    def wan_block(self, name, dim, ffn):
        self.tensor(f"{name}.modulation", 1, 6, dim, std=0.2)
        for attention in ("self_attn", "cross_attn"):
            for part in "qkvo":
                self.linear(f"{name}.{attention}.{part}", dim, dim)
            self.norm(f"{name}.{attention}.norm_q.weight", dim)
            self.norm(f"{name}.{attention}.norm_k.weight", dim)
        self.norm(f"{name}.norm3.weight", dim)
        self.tensor(f"{name}.norm3.bias", dim, std=0.02)
        self.linear(f"{name}.ffn.0", ffn, dim)
        self.linear(f"{name}.ffn.2", dim, ffn)


def wan(dim=128, ffn=256, blocks=2, text=4096, channels=16, out_channels=16, seed=0):
    """ComfyUI detects the defaults with no metadata. The wrapper needs `WRAPPER_WAN`."""
    model = Builder(seed)
    model.tensor("patch_embedding.weight", dim, channels, 1, 2, 2, std=0.12)
    model.tensor("patch_embedding.bias", dim, std=0.02)
    model.linear("text_embedding.0", dim, text)
    model.linear("text_embedding.2", dim, dim)
    model.linear("time_embedding.0", dim, 256)
    model.linear("time_embedding.2", dim, dim)
    model.linear("time_projection.1", 6 * dim, dim)
    for index in range(blocks):
        model.wan_block(f"blocks.{index}", dim, ffn)
    model.linear("head.head", 4 * out_channels, dim)
    model.tensor("head.modulation", 1, 2, dim, std=0.2)
    return model.state


WRAPPER_WAN = {"dim": 192, "ffn": 128, "blocks": 30, "text": 64}
WRAPPER_WAN_METADATA = {"config": json.dumps({"transformer": {"num_heads": 12, "text_dim": 64}})}  # For native graphs.


def flux(hidden=128, context=64, vector=64, seed=0):
    model = Builder(seed)
    model.linear("img_in", hidden, 64)
    model.linear("txt_in", hidden, context)
    for name, inputs in (("time_in", 256), ("vector_in", vector)):
        model.linear(f"{name}.in_layer", hidden, inputs)
        model.linear(f"{name}.out_layer", hidden, hidden)
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        model.linear(f"{stream}_mod.lin", 6 * hidden, hidden)
        model.linear(f"{stream}_attn.qkv", 3 * hidden, hidden)
        model.linear(f"{stream}_attn.proj", hidden, hidden)
        model.linear(f"{stream}_mlp.0", 4 * hidden, hidden)
        model.linear(f"{stream}_mlp.2", hidden, 4 * hidden)
    model.linear("single_blocks.0.modulation.lin", 3 * hidden, hidden)
    model.linear("single_blocks.0.linear1", 7 * hidden, hidden)
    model.linear("single_blocks.0.linear2", hidden, 5 * hidden)
    for owner in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        model.norm(f"{owner}.norm.query_norm.scale", 128)
        model.norm(f"{owner}.norm.key_norm.scale", 128)
    model.linear("final_layer.adaLN_modulation.1", 2 * hidden, hidden)
    model.linear("final_layer.linear", 64, hidden)
    return model.state


def clip_l():
    model = Builder()
    model.tensor("text_model.embeddings.token_embedding.weight", 49408, 64)
    model.tensor("text_model.embeddings.position_embedding.weight", 77, 64)
    norms = ["text_model.final_layer_norm"]
    for index in range(12):
        layer = f"text_model.encoder.layers.{index}"
        for part in ("q", "k", "v", "out"):
            model.linear(f"{layer}.self_attn.{part}_proj", 64, 64)
        model.linear(f"{layer}.mlp.fc1", 128, 64)
        model.linear(f"{layer}.mlp.fc2", 64, 128)
        norms += [f"{layer}.layer_norm1", f"{layer}.layer_norm2"]
    for name in norms:
        model.norm(f"{name}.weight", 64)
        model.tensor(f"{name}.bias", 64, std=0.02)
    model.linear("text_projection", 64, 64, bias=False)
    return model.state


def t5(vocabulary, own_bias_per_block, blocks=3):
    """For the sizes in `probe_nodes/tiny_encoders.py`."""
    model = Builder()
    model.tensor("shared.weight", vocabulary, 64)
    for index in range(blocks):
        attention, feed_forward = (f"encoder.block.{index}.layer.{part}" for part in (0, 1))
        for part in "qkvo":
            model.linear(f"{attention}.SelfAttention.{part}", 64, 64, bias=False)
        model.state[f"{attention}.SelfAttention.q.weight"] /= 4  # T5 leaves attention's scaling to the weights.
        if own_bias_per_block or index == 0:
            model.tensor(f"{attention}.SelfAttention.relative_attention_bias.weight", 32, 4)
        for part, shape in (("wi_0", (128, 64)), ("wi_1", (128, 64)), ("wo", (64, 128))):
            model.linear(f"{feed_forward}.DenseReluDense.{part}", *shape, bias=False)
        model.norm(f"{attention}.layer_norm.weight", 64)
        model.norm(f"{feed_forward}.layer_norm.weight", 64)
    model.norm("encoder.final_layer_norm.weight", 64)
    return model.state


def lora(state, share=0.01, rank=4, alpha=None, layers=None, seed=1):
    """A LoRA whose change to each layer is `share` of that layer's norm."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name in block_layers(state) if layers is None else layers:
        weight = state[f"{name}.weight"]
        down = torch.randn(rank, weight.shape[1], generator=generator) * weight.shape[1] ** -0.5
        up = torch.randn(weight.shape[0], rank, generator=generator)
        up *= share * weight.norm() / (up @ down).norm()
        if alpha is not None:
            tensors[f"diffusion_model.{name}.alpha"] = torch.tensor(float(alpha))
            up *= rank / alpha
        tensors[f"diffusion_model.{name}.lora_down.weight"] = down
        tensors[f"diffusion_model.{name}.lora_up.weight"] = up
    return tensors
