"""The loader for WanVideoWrapper graphs. Its inputs are `WanVideoModelLoader`'s, in the same order."""

from functools import partial
from typing import Any

from comfy_api.latest import io

from ..hosts.wanvideo.internals.loader import PRECISIONS, attention_modes
from ..loaders.options import OPTION_NAMES, Options
from . import folders
from .loaders import WAN_MODEL, Loader, path_to_load
from .runs import Reporter
from .widgets import CATEGORY, FORMAT_ALIASES, option_inputs, precise_steps_input, spare_layers_input

_MODEL = io.Custom("WANVIDEOMODEL")
_LINKS = {
    "compile_args": ("WANCOMPILEARGS", "From WanVideo Torch Compile Settings. The first run takes longer."),
    "block_swap_args": ("BLOCKSWAPARGS", "From WanVideo Block Swap: keeps part of the model in RAM to save VRAM."),
    "lora": ("WANVIDLORA", "From WanVideo Lora Select. LoRAs keep their full effect, with merge_loras on or off."),
    "vram_management_args": ("VRAM_MANAGEMENTARGS", "For 16-bit files only. With a quantized one, use block swap."),
    "extra_model": ("VACEPATH", "A module to add to the model, such as VACE. It may be quantized too."),
    "fantasytalking_model": ("FANTASYTALKINGMODEL", "From the FantasyTalking model loader."),
    "multitalk_model": ("MULTITALKMODEL", "A MultiTalk or InfiniteTalk model. It may be quantized too."),
    "fantasyportrait_model": ("FANTASYPORTRAITMODEL", "From the FantasyPortrait model loader."),
}


class WanVideoModelLoader(Loader):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=WAN_MODEL,
            display_name="Load FP8/NVFP4 Model (WanVideoWrapper)",
            search_aliases=["WanVideo Model Loader", "GGUF", *FORMAT_ALIASES],
            category=CATEGORY,
            description="Loads an FP8, NVFP4, INT8 or GGUF Wan model, in place of WanVideo Model Loader. "
            "Needs ComfyUI-WanVideoWrapper.",
            inputs=[
                io.Combo.Input(
                    "model",
                    options=folders.list_files("diffusion_models"),
                    tooltip="A Wan model from the diffusion_models folder. Its format is detected for you.",
                ),
                io.Combo.Input(
                    "base_precision",
                    options=list(PRECISIONS),
                    default="bf16",
                    tooltip="The precision of everything that is not quantized. bf16 suits nearly everyone.",
                ),
                io.Combo.Input(
                    "load_device",
                    options=["main_device", "offload_device"],
                    default="offload_device",
                    tooltip="Where the model waits between runs. main_device keeps it in VRAM, so it needs a big GPU.",
                ),
                io.Combo.Input(
                    "attention_mode",
                    options=attention_modes(),
                    default="sdpa",
                    optional=True,
                    tooltip="sdpa always works. The others are faster, but need their own package installed.",
                ),
                *(io.Custom(kind).Input(name, optional=True, tooltip=tip) for name, (kind, tip) in _LINKS.items()),
                io.Combo.Input(
                    "rms_norm_function",
                    options=["default", "pytorch"],
                    default="default",
                    optional=True,
                    advanced=True,
                    tooltip="pytorch is a little faster without torch.compile, and changes the result slightly.",
                ),
                *option_inputs(),
                precise_steps_input(),
                spare_layers_input(),
            ],
            outputs=[_MODEL.Output(display_name="model")],
        )

    @classmethod
    def execute(cls, model: str, **inputs: Any) -> io.NodeOutput:
        from ..hosts.wanvideo.internals.model import transformer_of
        from ..hosts.wanvideo.loading import load_wan_model
        from ..hosts.wanvideo.sampling import after_first_pass

        wrappers_own = {name: value for name, value in inputs.items() if name not in OPTION_NAMES}
        reporter = Reporter()
        with reporter.loading():
            path = path_to_load("diffusion_models", model)
            patcher = load_wan_model(path, Options.from_inputs(inputs), model=model, **wrappers_own)
        transformer = transformer_of(patcher)
        reporter.watch("model", transformer, partial(after_first_pass, transformer))
        return io.NodeOutput(patcher)


NODES = [WanVideoModelLoader]
