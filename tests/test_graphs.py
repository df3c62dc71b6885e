"""When acting is replayed as a graph. The CPU's module gets a stand-in, which freezes what a real graph would."""

import contextlib

import pytest
import torch
from agent_toys import build, weights
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch.overrides import TorchFunctionMode
from toys import fit

from rl_data.agents import DQN, PPO


class Recording(TorchFunctionMode):
    """Notes torch's calls, and repeats them on the same tensors with no Python in between."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        Recording.replays += 1
        for function, args, kwargs, result in self.calls:
            result.copy_(function(*args, **kwargs))


@pytest.fixture(autouse=True)
def graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Recording, "replays", 0)
    monkeypatch.setattr(torch.cpu, "CUDAGraph", Recording, raising=False)
    monkeypatch.setattr(torch.cpu, "graph", lambda graph, stream: graph, raising=False)


def trained(compile, **options):
    agent, data = build(DQN, compile=compile, lr=0.05, exploration=0.0)
    fit(agent, data, **options)
    return weights(agent)


def test_replayed_acting_learns_the_same():
    assert torch.equal(trained("auto"), trained(False))
    assert Recording.replays == 30  # All vector steps but the first two.


def test_a_failed_capture_falls_back_with_one_warning(monkeypatch):
    def refuse(graph, stream):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cpu, "graph", refuse)
    with pytest.warns(UserWarning, match="without CUDA graphs.*not permitted") as caught:
        assert torch.equal(trained("auto"), trained(False))
    assert sum("CUDA graphs" in str(each.message) for each in caught) == 1


def test_random_draws_work_after_a_failed_capture(monkeypatch):
    """As in torch 2.11, the generator refuses to draw from the start of a capture until one has ended well."""
    captures = []
    draw = torch.Tensor.exponential_

    @contextlib.contextmanager
    def capture(graph, stream):
        captures.append("open")
        yield
        captures[-1] = "ended"

    def guarded(tensor):
        if captures[-1:] == ["open"]:
            raise RuntimeError("Offset increment outside graph capture")
        return draw(tensor)

    expected = weights(fit(*build(PPO)).lightning_module)
    monkeypatch.setattr(torch.cpu, "graph", capture)
    monkeypatch.setattr(torch.Tensor, "exponential_", guarded)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert torch.equal(weights(fit(*build(PPO, compile="auto")).lightning_module), expected)


def broken(graph, inputs):
    raise OSError("no compiler here")


BROKEN = {"forward": broken, "backward": aot_autograd(fw_compiler=nop, bw_compiler=broken)}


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


def test_no_graph_is_replayed_once_a_failed_fit_has_moved_the_weights():
    agent, data = build(DQN, compile="auto")
    with contextlib.suppress(ZeroDivisionError):
        fit(agent, data, callbacks=[LambdaCallback(on_train_batch_start=lambda *_: 1 / 0)])
    for weight in agent.parameters():  # As a move to the host does.
        weight.data = weight.data.clone()
    with torch.no_grad():
        agent.eval().act(torch.zeros(2, 4))
    assert Recording.replays == 6


@pytest.mark.slow
def test_no_graphs_under_ddp_even_with_one_rank():
    try:
        trained("auto", strategy=DDPStrategy(process_group_backend="gloo"))
    finally:
        torch.distributed.destroy_process_group()
    assert Recording.replays == 0
