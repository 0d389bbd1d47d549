"""Tiny Wan variants for WanVideoWrapper. It never checks shapes, so the parts of fixed size can be thin."""

from .models import WRAPPER_WAN, Builder, lora, wan

DIM, FFN = WRAPPER_WAN["dim"], WRAPPER_WAN["ffn"]


def t2v(blocks=2, **sizes):
    return wan(**WRAPPER_WAN | {"blocks": blocks} | sizes)


def matrices(state):
    return [key.removesuffix(".weight") for key, t in state.items() if key.endswith(".weight") and t.dim() == 2]


def i2v(blocks=2):
    model = Builder(2)
    for name, outputs, inputs in (("1", 32, 1280), ("3", DIM, 32)):
        model.linear(f"img_emb.proj.{name}", outputs, inputs)
    for name, width in (("0", 1280), ("4", DIM)):
        model.norm(f"img_emb.proj.{name}.weight", width)
        model.tensor(f"img_emb.proj.{name}.bias", width, std=0.02)
    for index in range(blocks):
        model.linear(f"blocks.{index}.cross_attn.k_img", DIM, DIM)
        model.linear(f"blocks.{index}.cross_attn.v_img", DIM, DIM)
        model.norm(f"blocks.{index}.cross_attn.norm_k_img.weight", DIM)
    return t2v(blocks, channels=36) | model.state


def vace(blocks=1):
    model = Builder(3)
    model.tensor("vace_patch_embedding.weight", DIM, 96, 1, 2, 2, std=0.05)
    model.tensor("vace_patch_embedding.bias", DIM, std=0.02)
    model.linear("vace_blocks.0.before_proj", DIM, DIM)
    for index in range(blocks):
        model.wan_block(f"vace_blocks.{index}", DIM, FFN)
        model.linear(f"vace_blocks.{index}.after_proj", DIM, DIM)
    return model.state


def multitalk(blocks=2):
    model = Builder(4)
    for name, outputs, inputs in (("1", 32, 5 * 12 * 768), ("1_vf", 32, 8 * 12 * 768), ("2", 32, 32)):
        model.linear(f"audio_proj.proj{name}", outputs, inputs)
    model.linear("audio_proj.proj3", 32 * 768, 32)
    norms = {"audio_proj.norm": 768} | {f"blocks.{index}.norm_x": DIM for index in range(blocks)}
    for name, width in norms.items():
        model.norm(f"{name}.weight", width)
        model.tensor(f"{name}.bias", width, std=0.02)
    for index in range(blocks):
        for name, outputs, inputs in (("q_linear", DIM, DIM), ("proj", DIM, DIM), ("kv_linear", 2 * DIM, 768)):
            model.linear(f"blocks.{index}.audio_cross_attn.{name}", outputs, inputs)
    return model.state


def animate_shapes(dim, fusers, heads, widths=(32, 64, 128, 256, 512, 512, 512, 512)):
    """What Wan2.2-Animate adds to I2V, under the file's own names. The defaults are the real model's."""
    shapes = {"pose_patch_embedding.weight": (dim, 16, 1, 2, 2), "pose_patch_embedding.bias": (dim,)}

    def layer(name, *shape):
        shapes[f"{name}.weight"], shapes[f"{name}.bias"] = shape, shape[:1]

    convs = "motion_encoder.enc.net_app.convs"
    shapes |= {f"{convs}.0.0.weight": (widths[0], 3, 1, 1), f"{convs}.0.1.bias": (1, widths[0], 1, 1)}
    for index in range(1, 8):
        inputs, outputs = widths[index - 1 : index + 1]
        shapes |= {
            f"{convs}.{index}.conv1.0.weight": (inputs, inputs, 3, 3),
            f"{convs}.{index}.conv1.1.bias": (1, inputs, 1, 1),
            f"{convs}.{index}.conv2.1.weight": (outputs, inputs, 3, 3),
            f"{convs}.{index}.conv2.2.bias": (1, outputs, 1, 1),
            f"{convs}.{index}.skip.1.weight": (outputs, inputs, 1, 1),
        }
    shapes[f"{convs}.8.weight"] = (512, widths[-1], 4, 4)
    for index in range(5):
        layer(f"motion_encoder.enc.fc.{index}", 20 if index == 4 else 512, 512)
    shapes["motion_encoder.dec.direction.weight"] = (512, 20)
    layer("face_encoder.conv1_local.conv", 4096, 512, 3)
    layer("face_encoder.conv2.conv", 1024, 1024, 3)
    layer("face_encoder.conv3.conv", 1024, 1024, 3)
    layer("face_encoder.out_proj", dim, 1024)
    shapes["face_encoder.padding_tokens"] = (1, 1, 1, dim)
    for index in range(fusers):
        fuser = f"face_adapter.fuser_blocks.{index}"
        for name, outputs in (("linear1_kv", 2 * dim), ("linear1_q", dim), ("linear2", dim)):
            layer(f"{fuser}.{name}", outputs, dim)
        shapes[f"{fuser}.q_norm.weight"] = shapes[f"{fuser}.k_norm.weight"] = (dim // heads,)
    return shapes


def animate():
    """Six blocks, so that the second face fuser has to move to block 5."""
    model = Builder(5)
    for key, shape in animate_shapes(DIM, fusers=2, heads=12, widths=(2,) * 8).items():
        if key.endswith("norm.weight"):
            model.norm(key, *shape)
        else:  # The motion encoder scales its weights itself.
            model.tensor(key, *shape, std=1.0 if key.startswith("motion_encoder") else 0.05)
    return i2v(blocks=6) | model.state


def distillation_lora(state):
    """Like Wan's step-distillation LoRAs: factors for every linear layer, and diffs for biases, norms and the rest."""
    model = Builder(7)
    linear = [
        key.removesuffix(".weight") for key, tensor in state.items() if key.endswith(".weight") and tensor.dim() == 2
    ]
    for key, tensor in state.items():
        name, _, part = key.rpartition(".")
        if part == "bias" or (part == "weight" and name not in linear):
            model.tensor(f"diffusion_model.{name}.{'diff_b' if part == 'bias' else 'diff'}", *tensor.shape, std=0.01)
    return model.state | lora(state, 0.02, layers=linear)
