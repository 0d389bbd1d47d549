"""google/ddpm-cifar10-32, a trained U-Net of 36M weights, with the convolutions in its blocks as linear layers."""

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, UNet2DModel
from torch import nn

NAME = "google/ddpm-cifar10-32"


class PatchLinear(nn.Linear):
    """A convolution as a linear layer over its patches. Hooks on it see the patches."""

    def __init__(self, conv, is_watched):
        super().__init__(conv.weight[0].numel(), conv.out_channels, device="meta")
        self.weight, self.bias = nn.Parameter(conv.weight.detach().flatten(1)), conv.bias
        self.size, self.stride, self.padding = conv.kernel_size[0], conv.stride[0], conv.padding[0]
        self.is_watched = is_watched  # If not, it runs as a convolution, which is twice as fast.

    def __call__(self, image):
        if not self.is_watched:
            kernel = self.weight.view(self.out_features, -1, self.size, self.size)
            return F.conv2d(image, kernel, self.bias, self.stride, self.padding)
        padded = F.pad(image, [self.padding] * 4)
        patches = padded.unfold(2, self.size, self.stride).unfold(3, self.size, self.stride)
        return super().__call__(patches.permute(0, 2, 3, 1, 4, 5).flatten(3)).permute(0, 3, 1, 2).contiguous()


def unet(is_watched):
    model = UNet2DModel.from_pretrained(NAME, low_cpu_mem_usage=False).eval()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d) and "block" in name:
            model.set_submodule(name, PatchLinear(module, is_watched))
    return model.requires_grad_(False)


def noise(seeds):
    return torch.stack([torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


def sample(model, seeds, steps, before_step=lambda step: None):
    """DDIM's images, from 0 to 1."""
    scheduler = DDIMScheduler.from_pretrained(NAME)
    scheduler.set_timesteps(steps)
    x = noise(seeds)
    for step, time in enumerate(scheduler.timesteps):
        before_step(step)
        x = scheduler.step(model(x, time).sample, time, x).prev_sample
    return (x / 2 + 0.5).clamp(0, 1)
