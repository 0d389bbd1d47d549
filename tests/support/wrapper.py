"""Graphs for WanVideoWrapper, to hand to `Server.sample`."""

from .server import node


def stock_loader(name, **inputs):
    defaults = {"base_precision": "fp32", "quantization": "disabled", "load_device": "offload_device"}
    return node("WanVideoModelLoader", model=name, **defaults | inputs)


def our_loader(name, **inputs):
    defaults = {"base_precision": "fp32", "load_device": "offload_device"}
    return node("QuantLoaderWanVideoModel", model=name, **defaults | inputs)


def sampler(model, **inputs):
    """Two steps at cfg 1, so that each layer runs twice."""
    links = {"model": [model, 0], "image_embeds": ["embeds", 0], "text_embeds": ["text", 0]}
    settings = {"steps": 2, "cfg": 1.0, "shift": 5.0, "seed": 1, "scheduler": "euler", "force_offload": True}
    return node("WanVideoSampler", **links | settings | {"riflex_freq_index": 0, "rope_function": "comfy"} | inputs)


def wrapper_graph(loader, text=64, model="loader", **sampler_inputs):
    """`model` names the node to sample. Replace the "text" or "embeds" node for other conditioning."""
    return {
        "loader": loader,
        "inputs": node("ProbeInputs", text=text, pooled=0, latent="1"),
        "text": node("WanVideoTextEmbedBridge", positive=["inputs", 0]),
        "embeds": node("WanVideoEmptyEmbeds", width=64, height=64, num_frames=5),
        "sampler": sampler(model, **sampler_inputs),
    }


def lora_select(name, strength=1.0, merge=True, **inputs):
    return node("WanVideoLoraSelect", lora=name, strength=strength, merge_loras=merge, **inputs)
