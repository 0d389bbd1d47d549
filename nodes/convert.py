"""Converting, calibrating and comparing."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ..convert.recipe import FORMATS
from ..loaders.options import DIALECT_CHOICES
from . import folders
from .widgets import CATEGORY

_NO_LORA = "none"
_LORA_SLOTS = (1, 2, 3)
_IDENTICAL_PSNR = 100.0  # The FLOAT output's stand-in for infinity, which JSON cannot carry.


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


def _progress(node_id: str) -> Any:
    import comfy.model_management
    import comfy.utils
    from server import PromptServer

    from ..convert.progress import Pace

    bar, pace, shown = comfy.utils.ProgressBar(1), Pace(), set()

    def progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)
        if (text := pace.text(done, total)) not in shown:
            shown.add(text)
            PromptServer.instance.send_progress_text(text, node_id)

    return progress


def _files(model_name: str, format: str, output_name: str) -> tuple[str, Path, str]:
    """The source, the destination, and the name that loaders will list."""
    source, folder = folders.find_model(model_name)
    return source, *folders.new_model(output_name.strip() or f"{Path(source).stem}_{format}", folder)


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
                    "fp8-block: the most faithful. mixed: NVFP4, with FP8 where it matters most. bf16: back to 16 "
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
        **options: Any,
    ) -> io.NodeOutput:
        import comfy.model_management

        from ..convert import convert

        source, destination, name = _files(model_name, format, output_name)
        slots = [(options.pop(f"lora_{n}", _NO_LORA), options.pop(f"strength_{n}", 1.0)) for n in _LORA_SLOTS]
        device = comfy.model_management.get_torch_device()
        result = convert(
            source,
            destination,
            format,
            loras=[(folder_paths.get_full_path_or_raise("loras", name), s) for name, s in slots if name != _NO_LORA],
            calibration=folders.in_output(calibration) if calibration.strip() else None,
            target_size=round(target_size_gb * 1e9) if target_size_gb and format == "mixed" else None,
            keep=keep.replace(",", " ").split(),
            include=include.replace(",", " ").split(),
            device=device if device.type == "cuda" else "cpu",
            progress=_progress(cls.hidden.unique_id),
            **options,
        )
        logging.info("quantloader: %s", result)
        return io.NodeOutput(name, str(result), ui={"text": [str(result)]})


class Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantLoaderCalibrate",
            display_name="Calibrate FP8/NVFP4",
            category=CATEGORY,
            description="Watches the model while you sample as usual, so that Convert to FP8/NVFP4 can spend its "
            "precision where your work needs it. Your pictures do not change.",
            inputs=[
                io.Model.Input("model", tooltip="The model that you will convert, from any loader, after its LoRAs."),
                io.String.Input(
                    "filename_prefix",
                    default="calibration/model",
                    optional=True,
                    tooltip="Where in the output folder the statistics go. Each sampling run adds to the same file.",
                ),
                io.Boolean.Input(
                    "rank_layers",
                    default=True,
                    optional=True,
                    tooltip="Also measure which layers deserve FP8 in the mixed format. It runs the model about 20 "
                    "more times in each sampling run. Turn it off for other formats.",
                ),
            ],
            outputs=[io.Model.Output(), io.String.Output(display_name="calibration")],
        )

    @classmethod
    def execute(cls, model: Any, filename_prefix: str = "calibration/model", rank_layers: bool = True) -> io.NodeOutput:
        from ..convert import Calibrator, save_calibration
        from ..loaders.hosts.comfyui.calibration import calibrating

        name, calibrator = folders.unused_name(filename_prefix), Calibrator()

        def save() -> None:
            save_calibration(calibrator.statistics(), folders.in_output(name))

        save()  # Takes the name, before another Calibrate node can.
        return io.NodeOutput(calibrating(model, calibrator, rank_layers, save), name)


class Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantLoaderCompare",
            display_name="Compare FP8/NVFP4 Results",
            category=CATEGORY,
            description="Measures how far two renders of the same seed are apart, frame by frame, and shows where.",
            inputs=[
                io.Image.Input("reference", tooltip="The frames from the model that you trust."),
                io.Image.Input("images", tooltip="The frames from the other model, with the same seed and size."),
                io.Float.Input(
                    "amplify",
                    default=8.0,
                    min=1.0,
                    max=255.0,
                    step=1.0,
                    optional=True,
                    tooltip="How much to brighten the difference picture.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="difference"),
                io.String.Output(display_name="report"),
                io.Float.Output(display_name="psnr"),
                io.Float.Output(display_name="correlation"),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, reference: Any, images: Any, amplify: float = 8.0) -> io.NodeOutput:
        from ..convert import compare_frames

        result = compare_frames(reference, images, amplify)
        psnr, report = min(result.mean_psnr, _IDENTICAL_PSNR), str(result)
        return io.NodeOutput(result.difference, report, psnr, result.mean_correlation, ui={"text": [report]})


NODES = [Convert, Calibrate, Compare]
