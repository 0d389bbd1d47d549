import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import save_file
from torch import nn

from quantloader import CheckpointError, inspect, load_model, load_state_dict
from quantloader.ops.tensor.layout import is_packed
from support import reference
from support.dialect_writers import modelopt_svdquant
from support.every_format import WRITERS
from support.gguf_files import write_gguf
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


def test_a_depth_pruned_model_is_judged_by_the_modules_keys(tmp_path):
    def build(*numbers):
        return nn.ModuleDict({"blocks": nn.ModuleDict({str(number): nn.Linear(64, 64) for number in numbers})})

    save_file(build(0, 2, 5).state_dict(), tmp_path / "pruned.safetensors")
    report = load_model(build(0, 2, 5), tmp_path / "pruned.safetensors", quantize="nvfp4")
    assert report.formats == {"nvfp4": 3} and not report.warnings
    with pytest.raises(CheckpointError, match=r"layer blocks\.1: The file lacks 2"):
        load_model(build(0, 1, 2, 5), tmp_path / "pruned.safetensors")


class EveryOwner(nn.Module):
    """Each kind of module that may hold a 2-D weight."""

    def __init__(self):
        super().__init__()
        self.embed, self.linear, self.gate = nn.Embedding(32, 256), nn.Linear(256, 256), nn.Module()
        self.gate.weight = nn.Parameter(torch.randn(32, 256))

    def forward(self, tokens):
        return self.linear(self.embed(tokens)) @ self.gate.weight.T


@pytest.mark.parametrize("kind", [*WRITERS, "gguf"])
def test_each_declared_layer_arrives_or_the_load_names_it(tmp_path, kind):
    twin, model, path = EveryOwner(), EveryOwner(), tmp_path / "model.safetensors"
    layers = ["embed", "linear", "gate"]
    if kind == "gguf":
        keys = [f"{name}.weight" for name in layers]
        values = write_gguf(path := tmp_path / "model.gguf", twin.state_dict(), keys=keys)
    else:
        stored, values = quantize_state(twin.state_dict(), [WRITERS[kind]], layers)
        save_file(stored, path)
    twin.load_state_dict(values)
    report = load_model(model, path, matmul="exact")
    assert relative_error(model(TOKENS), twin(TOKENS)) < 1e-5
    assert isinstance(model.linear.weight, QuantizedTensor) and "expanded to floats" in report.warnings[0].message
    if kind == "gguf":
        weight = load_state_dict(path, torch.float32)["linear.weight"]
        assert relative_error(F.linear(torch.eye(256), weight).T, values["linear.weight"]) < 1e-6
    del model.gate
    with pytest.raises(CheckpointError, match="layer gate: The model has no place"):
        load_model(model, path)
    model.gate = nn.Module()
    model.gate.register_buffer("weight", torch.zeros(32, 256, dtype=torch.int8))
    with pytest.raises(CheckpointError, match=r"layer gate: It is a quantized weight, but the model holds torch\.int8"):
        load_model(model, path)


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


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ByHand(nn.Module):
    """The ways in which model code uses a layer's weight without `nn.Linear`'s own call."""

    def __init__(self):
        super().__init__()
        self.read, self.subclass = nn.Linear(64, 64), Doubling(64, 64)

    def forward(self, x):
        weight = self.read.weight
        x = F.linear(self.subclass(x.to(weight.dtype)), weight, self.read.bias)
        x = F.linear(x.double(), weight.to(torch.float64)).float() + x @ weight.T
        return x + F.linear(x, torch.cat([weight[32:], weight.detach()[:32]]))


@pytest.mark.parametrize("writer", [reference.smoothed_nvfp4, modelopt_svdquant])
def test_a_module_that_multiplies_by_hand_gets_the_whole_weight(tmp_path, kernel_calls, writer):
    model, twin, report = loaded_pair(tmp_path, lambda: nn.Sequential(ByHand()), writer, ["0.read", "0.subclass"])
    x, codes = torch.randn(3, 64), model[0].read.weight
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            assert relative_error(model(x), twin(x)) < 1e-5 and relative_error(model[0](x), twin(x)) < 1e-5
    assert kernel_calls().total() >= 3 * 2 * 2 and not report.warnings
    assert model[0].read.weight is codes  # Outside a call it is the parameter.
    with torch.no_grad():
        assert relative_error(torch.compile(model, fullgraph=True, backend="aot_eager")(x), twin(x)) < 1e-5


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
