"""Converting a model to a new file."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ..convert.recipe import FORMATS, MIXED_WITH, parse_layer_formats
from ..loaders.errors import printable
from ..loaders.files import shard_names
from ..loaders.options import DIALECT_CHOICES
from . import folders
from .calibrate import Calibrate
from .compare import Compare
from .widgets import CATEGORY

_NO_LORA = "none"
_LORA_SLOTS = (1, 2, 3)


def _rare(kind: Any, name: str, tooltip: str, **settings: Any) -> Any:
    return kind.Input(name, tooltip=tooltip, optional=True, advanced=True, **settings)


def _lora_inputs(slot: int) -> list[Any]:
    shared = {"optional": True, "advanced": slot > 1}
    names = [_NO_LORA, *folder_paths.get_filename_list("loras")]
    tooltip = "A LoRA to bake into the new file."
    return [
        io.Combo.Input(f"lora_{slot}", options=names, default=_NO_LORA, tooltip=tooltip, **shared),
        io.Float.Input(
            f"strength_{slot}", default=1.0, min=-100.0, max=100.0, step=0.01, tooltip="That LoRA's strength.", **shared
        ),
    ]


def _files(model_name: str, format: str, output_name: str) -> tuple[str, Path, str]:
    """The source, the destination, and the name that loaders will list."""
    source, folder = folders.find_model(model_name)
    return source, *folders.new_model(
        output_name.strip() or f"{shard_names.model_name(Path(source).stem)}_{format}", folder
    )


class Convert(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantLoaderConvert",
            display_name="Convert to FP8/NVFP4",
            category=CATEGORY,
            description="Writes a smaller copy of a model to the output folder, where the loader nodes will list it.",
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=folders.model_names(),
                    tooltip="The model to convert. A 16-bit file gives the best result. It is never changed.",
                ),
                io.Combo.Input(
                    "format",
                    options=list(FORMATS),
                    default="nvfp4",
                    tooltip="nvfp4: the smallest, and the fastest on RTX 50. fp8-tensor: half size, for any loader. "
                    "int8-convrot: half size, for cards without FP8, such as RTX 30. "
                    "fp8-block: the most faithful FP8. mixed: NVFP4, with FP8 where it matters most. bf16: back to 16 "
                    "bits. same: keep the format, and only repack or merge LoRAs.",
                ),
                io.String.Input(
                    "output_name", default="", tooltip="The new file's name. Empty: the model's name and the format."
                ),
                io.Float.Input(
                    "target_size_gb",
                    default=0.0,
                    min=0.0,
                    max=10000.0,
                    step=0.1,
                    round=False,
                    optional=True,
                    tooltip="For mixed: the largest size that the file may have. 0 gives FP8 to a third of the model.",
                ),
                io.String.Input(
                    "calibration",
                    default="",
                    optional=True,
                    tooltip="For better quality, link the Calibrate node here, or type the name of a file it saved.",
                ),
                io.Latent.Input(
                    "after", optional=True, tooltip="Link the sampler that calibrates, so that converting waits for it."
                ),
                *(widget for slot in _LORA_SLOTS for widget in _lora_inputs(slot)),
                _rare(io.String, "keep", "Layers to leave in 16 bits: parts of names, between commas.", default=""),
                _rare(io.String, "include", "Layers to quantize although they would be left alone.", default=""),
                _rare(io.Boolean, "search", "Search for the best scales. Off is faster, but noisier.", default=True),
                _rare(io.Int, "block_size", "For fp8-block: weights per scale.", default=64, min=2, max=4096),
                _rare(io.Boolean, "for_stock", "Only write a file that ComfyUI's own loader reads.", default=False),
                _rare(
                    io.Combo, "dialect", "Which tool wrote the model.", options=list(DIALECT_CHOICES), default="auto"
                ),
                _rare(io.Boolean, "overwrite", "Replace a file that already has this name.", default=False),
                _rare(
                    io.String,
                    "layer_formats",
                    "Another format for some layers, between commas: attn=fp8-tensor, blocks.0.=bf16",
                    default="",
                ),
                _rare(
                    io.Combo,
                    "mixed_with",
                    "For mixed: the format of the layers that get more than NVFP4.",
                    options=list(MIXED_WITH),
                    default=MIXED_WITH[0],
                ),
                io.Boolean.Input(
                    "dry_run", default=False, optional=True, tooltip="Only say how large the file would be."
                ),
            ],
            outputs=[io.String.Output(display_name="file_name"), io.String.Output(display_name="report")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(
        cls, model_name: str | None, format: str | None, output_name: str | None, calibration: str | None = "", **_: Any
    ) -> tuple[int, int]:
        """Converts again once the output is deleted, or a named calibration has grown. Linked inputs come as None."""
        missing = recorded = 0
        with suppress(ValueError, OSError):  # `execute` reports it.
            if model_name and format and output_name is not None:
                missing = folders.times_missing(_files(model_name, format, output_name)[1])
            if calibration:
                recorded = folders.in_output(calibration).stat().st_mtime_ns
        return missing, recorded

    @classmethod
    def execute(
        cls,
        model_name: str,
        format: str,
        output_name: str = "",
        target_size_gb: float = 0.0,
        calibration: str = "",
        after: Any = None,
        keep: str = "",
        include: str = "",
        layer_formats: str = "",
        **options: Any,
    ) -> io.NodeOutput:
        from ..convert import convert
        from ..convert.progress import progress_words
        from ..loaders.hosts.comfyui.files import quantizing_device
        from ..loaders.hosts.comfyui.lora_merging import merge_as_comfyui
        from ..loaders.hosts.comfyui.progress import progress_bar

        source, destination, name = _files(model_name, format, output_name)
        slots = [(options.pop(f"lora_{n}", _NO_LORA), options.pop(f"strength_{n}", 1.0)) for n in _LORA_SLOTS]
        result = convert(
            source,
            destination,
            format,
            loras=[(folder_paths.get_full_path_or_raise("loras", name), s) for name, s in slots if name != _NO_LORA],
            calibration=folders.in_output(calibration) if calibration.strip() else None,
            target_size=round(target_size_gb * 1e9) if target_size_gb and format == "mixed" else None,
            keep=keep.replace(",", " ").split(),
            include=include.replace(",", " ").split(),
            device=quantizing_device(),
            progress=progress_bar(progress_words(), cls.hidden.unique_id),
            layer_formats=parse_layer_formats(rule for rule in layer_formats.split(",") if rule.strip()),
            allow_unmatched=True,
            host_merger=merge_as_comfyui,
            **options,
        )
        logging.info("quantloader: %s", result)
        for lora, keys in result.unmatched_keys.items():  # The report shows only the first.
            logging.info("quantloader: These keys of %s matched nothing: %s", lora, printable(", ".join(keys)))
        return io.NodeOutput(name, str(result), ui={"text": [str(result)]})


NODES = [Convert, Calibrate, Compare]
