"""`compile=True`, on the CPU."""

import pytest
import torch
from agent_toys import build, weights
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from toys import fit

from rl_data.agents import DQN


def trained(compile, **options):
    agent, data = build(DQN, compile=compile, lr=0.05, exploration=0.0)
    fit(agent, data, **options)
    return weights(agent)


def broken(graph, inputs):
    raise OSError("no compiler here")


BROKEN = {"forward": broken, "backward": aot_autograd(fw_compiler=nop, bw_compiler=broken)}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BROKEN.values(), ids=BROKEN)
def test_a_failed_compilation_falls_back_with_one_warning(backend):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend), pytest.warns(UserWarning) as caught:
        actual = trained(True)
    (message,) = [str(each.message) for each in caught if "without torch.compile" in str(each.message)]
    assert "no compiler here" in message
    assert torch.equal(actual, trained(False))


def test_a_mistake_in_a_compiled_loss_is_raised_as_it_is(recwarn):
    class Mistaken(DQN):
        def loss(self, batch):
            return {"loss": (batch.obs + batch.returns).sum()}

    with pytest.raises(RuntimeError, match=r"^The size of tensor a") as raised:
        fit(*build(Mistaken, compile=True))
    assert raised.type is RuntimeError
    assert not any("without torch.compile" in str(each.message) for each in recwarn)
