"""Lets ComfyUI build narrow text encoders. It does not read their sizes from a file, but takes them as options."""

import comfy.sd

_T5 = {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 10240}  # Detection needs that d_ff, and 24 blocks.
CONFIGS = {
    "umt5xxl_model_config": _T5 | {"vocab_size": 64},
    "t5xxl_model_config": _T5,
    "clip_l_model_config": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4},
}
_build = comfy.sd.CLIP.__init__


def build_tiny(self, *args, model_options=None, **kwargs):
    _build(self, *args, model_options=(model_options or {}) | CONFIGS, **kwargs)


class ProbeTinyEncoders:
    RETURN_TYPES = ()
    FUNCTION = "install"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def install(self):
        comfy.sd.CLIP.__init__ = build_tiny
        return ()


NODE_CLASS_MAPPINGS = {"ProbeTinyEncoders": ProbeTinyEncoders}
