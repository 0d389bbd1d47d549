"""Lets ComfyUI build narrow text encoders. It does not read their sizes from a file, but takes them as options."""

import comfy.sd

_T5 = {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 128, "num_layers": 3}
CONFIGS = {
    "umt5xxl_model_config": _T5 | {"vocab_size": 64},
    "t5xxl_model_config": _T5,
    "clip_l_model_config": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4},
}
_build, _detect = comfy.sd.CLIP.__init__, comfy.sd.detect_te_model


def build_tiny(self, *args, model_options=None, **kwargs):
    _build(self, *args, model_options=(model_options or {}) | CONFIGS, **kwargs)


def detect_tiny(state):
    """ComfyUI knows T5 XXL by its size."""
    if "encoder.block.0.layer.1.DenseReluDense.wi_1.weight" in state:
        return comfy.sd.TEModel.T5_XXL
    return _detect(state)


class ProbeTinyEncoders:
    RETURN_TYPES = ()
    FUNCTION = "install"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def install(self):
        comfy.sd.CLIP.__init__, comfy.sd.detect_te_model = build_tiny, detect_tiny
        comfy.sd.model_management.args.fp32_text_enc = True  # Or stock rounds a float twin's weights to 16 bits.
        return ()


NODE_CLASS_MAPPINGS = {"ProbeTinyEncoders": ProbeTinyEncoders}
