import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from quantloader import CheckpointError, inspect, load_model
from quantloader.ops.tensor.layout import is_packed
from support import reference
from support.dialect_writers import modelopt_svdquant
from support.integer_layers import HOST_WRITERS, kitchen_kernel_calls
from support.reference import quantize_state, relative_error

LAYERS = {
    "embed": reference.comfy_fp8,
    "conv": reference.comfy_fp8,
    "first": reference.musubi_channel,
    "second": reference.smoothed_nvfp4,
    "padded": reference.comfy_nvfp4,
    "attention.out_proj": reference.smoothed_nvfp4,
}
TOKENS = torch.tensor([[1, 5, 7, 2], [9, 0, 3, 3]])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 64)
        self.conv = nn.Conv1d(64, 64, 3, padding=1)
        self.norm = nn.BatchNorm1d(64)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)
        self.first, self.second, self.padded = nn.Linear(64, 128), nn.Linear(128, 100), nn.Linear(100, 75)
        self.eval()

    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).mT)).mT
        return self.padded(self.second(self.first(self.attention(x, x, x)[0]).relu()))


@pytest.fixture
def checkpoint(tmp_path):
    torch.manual_seed(0)
    twin = Network()
    quantized, values = quantize_state(twin.state_dict(), list(LAYERS.values()), LAYERS)
    twin.load_state_dict(values)

    def write(prefix="", without=(), **extra):
        tensors = {prefix + key: value for key, value in (quantized | extra).items() if key not in without}
        save_file(tensors, tmp_path / "network.safetensors")
        return tmp_path / "network.safetensors"

    return write, twin(TOKENS)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_any_module_matches_its_twin(checkpoint, kernel_calls, device, prefix):
    write, expected = checkpoint
    with torch.device(device):
        model = Network()
    report = load_model(model, write(prefix))
    with torch.inference_mode():
        assert relative_error(model(TOKENS), expected) < 1e-5
    assert kernel_calls() == {"cpu": 3}
    assert report.formats == {"fp8-tensor": 1, "fp8-channel": 1, "nvfp4": 2, "unquantized": 2}
    assert ["attention.out_proj" in notice.message for notice in report.warnings] == [True]


def test_loading_twice_smooths_once(checkpoint):
    write, expected = checkpoint
    model = Network()
    for _ in range(2):
        load_model(model, write())
    assert relative_error(model(TOKENS), expected) < 1e-5


def test_the_module_can_change_dtype_and_device_afterwards(checkpoint):
    write, expected = checkpoint
    model = Network()
    load_model(model, write(), dtype=torch.bfloat16)
    assert model(TOKENS).dtype == torch.bfloat16
    assert relative_error(model.float()(TOKENS), expected) < 0.02
    weight = model.to("meta").second.weight
    assert is_packed(weight) and weight._qdata.is_meta and weight.params.block_scale.is_meta


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"without": ["first.bias"]}, "lacks 1 of the model's tensors, such as first.bias"),
        ({"stray": torch.ones(1)}, "no place for 1 of the file's tensors, such as stray"),
        ({"norm.weight": torch.ones(3)}, r"layer norm: Its shape is \[3\]"),
    ],
)
def test_a_file_for_another_model_changes_nothing(checkpoint, change, message):
    model = Network()
    before = model(TOKENS)
    with pytest.raises(CheckpointError, match=message):
        load_model(model, checkpoint[0](**change))
    assert torch.equal(model(TOKENS), before)


def test_a_partial_load_is_reported(checkpoint):
    report = load_model(Network(), checkpoint[0](without=["first.bias"]), strict=False)
    assert "first.bias" in report.warnings[0].message


def test_real_values_are_never_cut_off_as_padding(checkpoint):
    model = Network()
    model.padded = nn.Linear(100, 70, bias=False)
    with pytest.raises(CheckpointError, match="layer padded: The weight is 80x112, but the model needs 70x100"):
        load_model(model, checkpoint[0](without=["padded.bias"]))


def test_tied_weights_stay_tied(tmp_path):
    model = nn.Sequential(nn.Embedding(16, 64), nn.Linear(64, 16, bias=False))
    model[1].weight = model[0].weight
    quantized, twin = quantize_state({"0.weight": torch.randn(16, 64)}, layers=["0"])
    save_file(quantized, tmp_path / "tied.safetensors")
    load_model(model, tmp_path / "tied.safetensors")
    assert model[1].weight is model[0].weight
    assert relative_error(model(TOKENS), twin["0.weight"][TOKENS] @ twin["0.weight"].t()) < 1e-5


def test_a_wrong_option_lists_the_right_ones(checkpoint):
    with pytest.raises(ValueError, match="matmul must be one of auto, exact, fast"):
        inspect(checkpoint[0](), matmul="quick")


class WithUnsavedBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("positions", torch.arange(64.0), persistent=False)


@pytest.mark.parametrize("initialize", [None, lambda module: None])
def test_a_buffer_that_would_stay_on_the_meta_device_is_refused(tmp_path, initialize):
    save_file(WithUnsavedBuffer().state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        module = WithUnsavedBuffer()
    module._init_weights = initialize
    with pytest.raises(CheckpointError, match="buffer positions is on the meta device"):
        load_model(module, tmp_path / "model.safetensors")
    assert module.layer.weight.is_meta
    (warning,) = load_model(module, tmp_path / "model.safetensors", strict=False).warnings
    assert "positions" in warning.message


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_a_transformers_model_on_the_meta_device_gets_its_buffers(tmp_path, family):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=16, **sizes)
    twin = transformers.AutoModel.from_config(config).eval()
    layers = [name for name, layer in twin.named_modules() if isinstance(layer, nn.Linear)]
    quantized, values = quantize_state(twin.state_dict(), reference.MIXED, layers)
    twin.load_state_dict(values)
    save_file(quantized, tmp_path / "model.safetensors")
    with torch.device("meta"):
        module = transformers.AutoModel.from_config(config).eval()
    load_model(module, tmp_path / "model.safetensors")
    assert relative_error(module.to("cpu")(TOKENS)[0], twin(TOKENS)[0]) < 1e-5


def test_quantizing_on_load_never_maps_the_whole_file(tmp_path, monkeypatch):
    model = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(64, 64))})
    save_file(model.state_dict(), tmp_path / "big.safetensors")
    monkeypatch.setattr("quantloader.loaders.files.checkpoint.safe_open", lambda *_, **__: pytest.fail("mapped whole"))
    assert load_model(model, tmp_path / "big.safetensors", quantize="nvfp4").formats == {"nvfp4": 1}


def loaded_pair(tmp_path, build, writer, layers, **options):
    torch.manual_seed(0)
    twin, model = build(), build()
    quantized, values = quantize_state(twin.state_dict(), [writer], layers)
    twin.load_state_dict(values)
    save_file(quantized, tmp_path / "model.safetensors")
    return model, twin, load_model(model, tmp_path / "model.safetensors", **options)


def test_svdquants_term_is_added_beside_the_kernel_and_into_expanded_layers(tmp_path, kernel_calls):
    model, twin, _ = loaded_pair(tmp_path, Network, modelopt_svdquant, ["first", "attention.out_proj"])
    load_model(model, tmp_path / "model.safetensors")
    with torch.inference_mode():
        assert relative_error(model(TOKENS), twin(TOKENS)) < 1e-5 and kernel_calls() == {"cpu": 1}
        x = torch.randn(3, 64)
        compiled = torch.compile(nn.Sequential(model.first), fullgraph=True, backend="aot_eager")
        assert relative_error(compiled(x), twin.first(x)) < 1e-5


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return F.linear(self.called(x.to(self.called.weight.dtype)), self.read.weight)


@pytest.mark.parametrize("writer", [reference.smoothed_nvfp4, modelopt_svdquant, reference.comfy_nvfp4])
def test_a_module_that_multiplies_by_hand_is_right_or_warned_of(tmp_path, caplog, writer):
    model, twin, report = loaded_pair(tmp_path, ByHand, writer, ["called", "read"])
    x = torch.randn(3, 64)
    with torch.inference_mode():
        is_right = relative_error(model(x), twin(x)) < 1e-5
    assert is_right == (writer is reference.comfy_nvfp4)
    warned = [notice.message for notice in report.warnings]
    assert len(warned) == (not is_right)
    assert all("weights of read directly" in message and message in caplog.text for message in warned)


@pytest.mark.parametrize("format", HOST_WRITERS)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_integer_layers_keep_their_kernel_or_are_exact(tmp_path, monkeypatch, format, mode):
    def build():
        return nn.Sequential(nn.Linear(256, 256))

    x = torch.randn(2, 5, 256)
    for matmul, least, most, expected_calls in (("auto", 1e-4, 0.3, 1), ("exact", 0, 1e-5, 0)):
        model, twin, report = loaded_pair(tmp_path, build, HOST_WRITERS[format], ["0"], matmul=matmul)
        with mode(), kitchen_kernel_calls(monkeypatch) as calls:
            assert least <= relative_error(model(x), twin(x)) < most and calls.total() == expected_calls
        stored, _ = HOST_WRITERS[format](twin[0].weight.detach())
        assert report.layers[0].nbytes == sum(t.nbytes for key, t in stored.items() if key != "comfy_quant")
