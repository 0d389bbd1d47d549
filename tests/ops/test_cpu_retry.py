import pytest
import torch

from quantloader.ops.devices import on_cpu_if_full

GPU = torch.device("cuda", 1)


def failing_on_a_gpu(error):
    def work(device):
        if device == GPU:
            raise error
        return device.type

    return work


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError("CUDA"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_full_gpu_gives_way_to_the_cpu_and_the_log_says_so_once(error, caplog):
    for _ in range(2):
        assert on_cpu_if_full(failing_on_a_gpu(error), GPU, f"testing {error}") == "cpu"
    assert caplog.text.count("ran out of VRAM") == 1


def test_another_error_is_not_hidden():
    with pytest.raises(RuntimeError, match="illegal"):
        on_cpu_if_full(failing_on_a_gpu(RuntimeError("an illegal memory access")), GPU, "testing")
