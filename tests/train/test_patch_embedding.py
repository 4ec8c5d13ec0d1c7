"""The faster patch embedding, against torch's own convolution."""

import copy

import pytest
import torch

from benchbench._train.patch_embedding import speed_up_patch_embedding


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("layer", "size", "is_changed"),
    [
        ({"kernel_size": 4, "stride": 4}, (8, 12), True),
        ({"kernel_size": (2, 3), "stride": (2, 3), "bias": False}, (8, 12), True),
        ({"kernel_size": 4, "stride": 4}, (9, 14), True),
        ({"kernel_size": 6, "stride": 4, "padding": 1}, (8, 12), False),
        ({"kernel_size": 4, "stride": 4, "padding": 2}, (8, 12), False),
    ],
)
def test_outputs_and_gradients_are_those_of_the_convolution(layer, size, is_changed, layout):
    torch.manual_seed(0)
    stock = torch.nn.Conv2d(3, 5, **layer).double().to(memory_format=layout)
    speed_up_patch_embedding(faster := copy.deepcopy(stock))
    assert (type(faster) is not torch.nn.Conv2d) == is_changed
    images = torch.rand(2, 3, *size, dtype=torch.double).contiguous(memory_format=layout).requires_grad_()

    def computed(network):
        maps = network(images)
        return maps, torch.autograd.grad(maps.sin().sum(), [images, *network.parameters()])

    torch.testing.assert_close(computed(faster), computed(stock))
