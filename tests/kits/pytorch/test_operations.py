"""Outputs and gradients against eager PyTorch's, on its own samples of its modules."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from trainer.config.errors import RecipeError
from trainer.core.engine.protocols.hardware import Hardware

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
pytest.importorskip("torchax")
pytest.importorskip("expecttest")
import torch.nn.functional as F  # noqa: E402
from torch.testing._internal.common_modules import module_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from trainer.core.kits.pytorch.tensors import holding, tensors_of, to_numpy  # noqa: E402
from trainer.core.kits.pytorch.tracing import call_torch  # noqa: E402

SAMPLES = 4
# Some of their samples look at values, or need a kernel that JAX lacks. None may be wrong.
REFUSED = re.compile(
    "AdaptiveMaxPool|FractionalMaxPool|BatchNorm|Multi.*MarginLoss|GaussianNLL|CTC|Transformer(Encoder)?$"
)
MODULES = [info for info in module_db if not info.is_lazy]


def check(function, given):
    """The gradient is that of a fixed random sum of the outputs."""

    def weighted(outputs, convert):
        floats = [each for each in tree_leaves(outputs) if "float" in str(each.dtype)]
        draw = np.random.default_rng(0).normal
        return sum((each * convert(draw(size=each.shape))).sum() for each in floats)

    given = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), given)
    tensors = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
    arrays = [to_numpy(each).copy() for each in tensors]
    wanted = [index for index, each in enumerate(tensors) if each.requires_grad]

    def ours(some):
        every = iter(some.get(index, array) for index, array in enumerate(arrays))
        inputs = tree_map_only(torch.Tensor, lambda _: next(every), given)
        outputs = call_torch(function, inputs, jax.random.key(0), Hardware())
        outputs = [each for each in tree_leaves(outputs) if each is not None]
        return weighted(outputs, jnp.asarray), outputs

    gradients, outputs = jax.jit(jax.grad(ours, has_aux=True))({i: arrays[i] for i in wanted})
    theirs = function(tree_map_only(torch.Tensor, torch.clone, given))
    theirs = [each for each in tree_leaves(theirs) if each is not None]
    weighted(theirs, torch.tensor).backward()
    for found, expected in zip(outputs, theirs, strict=True):
        assert_allclose(found, to_numpy(expected), rtol=1e-3, atol=1e-4)
    for index in wanted:
        expected = tensors[index].grad
        assert_allclose(gradients[index], 0 if expected is None else expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_a_module_of_pytorchs_own(info):
    torch.manual_seed(0)
    is_training = "Norm" in info.name
    samples = info.module_inputs_func(info, "cpu", torch.float32, True, is_training)
    for sample in samples[:: -(-len(samples) // SAMPLES)]:
        made = sample.constructor_input
        module = info.module_cls(*made.args, **made.kwargs).train(is_training)

        def call(given, module=module):
            with holding(module, given[0]):
                return module(*given[1], **given[2]), list(module.buffers())

        inputs = sample.forward_input.args, sample.forward_input.kwargs
        try:
            check(call, (tensors_of(module), *inputs))
        except RecipeError:
            if not REFUSED.search(info.name):
                raise


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: -2 * gradient)


def write_through_views(x):
    h = x * 1
    h.view(-1)[0] = 7.0
    h.narrow(1, 0, 2).mul_(x[:, 2:])
    h.transpose(2, 3)[..., 0] += 1
    h.transpose(2, 3).contiguous().zero_()
    return h


def write_without_gradient(x):
    h = x * x
    with torch.no_grad():
        h.mul_(3)
    h.data.clamp_(max=1)
    return h


def hooked(x):
    h = x * 1
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


def written_into_a_constant(x):
    h = torch.zeros(x.shape)
    h[torch.arange(2) == 1] = x[0]
    return h.masked_fill_(x > 1, 2)


KERNEL = torch.arange(108.0).reshape(4, 3, 3, 3) / 99
TRAPS = [
    *(write_through_views, write_without_gradient, hooked, written_into_a_constant, Reversal.apply),
    lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True),
    lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    lambda x: F.max_pool2d(x.relu(), 2, 1, dilation=2),
    lambda x: F.conv_transpose2d(x, KERNEL, stride=2, output_padding=1, groups=2),
    lambda x: F.softplus(x * 100),
    lambda x: (x * 0).norm(dim=1) + (x * 0).abs().sum(1) + (x * 0).clamp(min=0).sum(1),
    lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    lambda x: F.interpolate(x[0], 4, mode="linear"),
    lambda x: torch.searchsorted(torch.linspace(-1, 1, 5), x, right=True) * x,
    lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=False),
    lambda x: x.unfold(2, 3, 2).cumsum(-1).topk(2).values,
    lambda x: torch.utils.checkpoint.checkpoint(F.gelu, x, use_reentrant=False),
]


@pytest.mark.parametrize("function", TRAPS)
def test_what_is_easily_got_wrong(function):
    torch.manual_seed(0)
    check(function, torch.randn(2, 4, 6, 6, requires_grad=True))


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda: torch.distributions.Normal(1.0, 2.0).sample([4000]), 1, 2),
        (lambda: torch.empty(4000).exponential_(2), 0.5, 0.5),
        (lambda: torch.randn(4000, device="cpu"), 0, 1),
        (lambda: torch.empty(4000).uniform_(1, 4), 2.5, 0.866),
        (lambda: torch.empty(4000).normal_(3, 0.5), 3, 0.5),
        (lambda: torch.empty(4000).bernoulli_(0.2), 0.2, 0.4),
        (lambda: torch.randint(2, 4, [4000]), 2.5, 0.5),
        (lambda: torch.multinomial(torch.tensor([4.0, 1]), 4000, True), 0.2, 0.4),
        (lambda: F.dropout2d(torch.ones(40, 100, 1, 1), 0.5), 1, 1),
    ],
)
def test_random_numbers_follow_the_key_and_their_distribution(draw, mean, deviation):
    drawn = jax.jit(lambda key: call_torch(lambda _: draw(), (), key, Hardware()))
    first, again, other = (drawn(jax.random.key(seed)) for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()
    assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.1 * deviation)
