"""This patch notices when a recipe asks torch about the GPU, and can answer for a GPU that this host lacks.

Why: the controller builds the config, and it may run on a host with no GPU or with another than the nodes.

Remove when TorchTitan's recipes leave such questions until the trainer is built.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, ModuleType
from unittest import mock

import torch

from torchtitan_monarch.adapters.titan.patches.cpu import CpuDeviceModule

# These libraries get true answers while they are imported, since a false answer would make them load a
# driver.
_LIBRARIES = ("torch", "torchao", "torchft", "torchtitan", "torchvision", "transformers", "triton")
_NUM_GPUS = 8
_RUNTIME_VERSIONS = {"rocm": {"hip": "7.0", "cuda": None}, "cuda": {"hip": None, "cuda": "13.0"}}


@dataclass(frozen=True)
class _GpuProperties:
    """Holds the fields of `torch.cuda.get_device_properties` that recipes read."""

    name: str
    gcnArchName: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


@dataclass(frozen=True)
class StandIn:
    """A stand-in is a GPU that a node might have. Nothing that trains is built from its answers."""

    platform: str
    name: str
    architecture: str
    capability: tuple[int, int]
    memory_gib: int
    num_processors: int

    def answers(self) -> dict[str, object]:
        """Return this GPU's answer to each question, by the name of torch's function."""
        memory = self.memory_gib * 2**30
        properties = _GpuProperties(
            name=self.name,
            gcnArchName=self.architecture,
            major=self.capability[0],
            minor=self.capability[1],
            total_memory=memory,
            multi_processor_count=self.num_processors,
        )
        return {
            "is_available": True,
            "is_bf16_supported": True,
            "device_count": _NUM_GPUS,
            "current_device": 0,
            "current_accelerator": torch.device("cuda"),
            "get_device_name": self.name,
            "get_device_capability": self.capability,
            "get_device_properties": properties,
            "mem_get_info": (memory, memory),
            **_RUNTIME_VERSIONS[self.platform],
        }


STAND_INS = (
    StandIn("rocm", "AMD Instinct MI300X", "gfx942", (9, 4), 192, 304),
    StandIn("rocm", "AMD Instinct MI355X", "gfx950", (9, 5), 288, 256),
    StandIn("cuda", "NVIDIA H100", "sm_90", (9, 0), 80, 132),
    StandIn("cuda", "NVIDIA B200", "sm_100", (10, 0), 180, 148),
)


@dataclass
class Questions:
    """Records whether anything asked about the GPU within one `listening` block."""

    stand_in: StandIn | None
    were_asked: bool = False
    were_asked_by_an_import: bool = False


# A stack, and not a closure, because a module may keep a function that it imported while we listened.
_listeners: list[Questions] = []


@contextlib.contextmanager
def listening(stand_in: StandIn | None) -> Iterator[Questions]:
    """Record the questions that are asked within the block. With no `stand_in`, this host answers them."""
    with contextlib.ExitStack() as stack:
        for owner in (torch.cuda, torch.accelerator, CpuDeviceModule):
            for name in STAND_INS[0].answers():
                ask = vars(owner).get(name)
                if callable(ask):
                    stack.enter_context(mock.patch.object(owner, name, _overheard(name, ask)))
        stack.callback(setattr, torch.version, "__class__", type(torch.version))
        torch.version.__class__ = _OverheardVersions
        questions = Questions(stand_in)
        _listeners.append(questions)
        stack.callback(_listeners.pop)
        yield questions


def _overheard(name: str, ask: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(ask)
    def answer(*args: object, **kwargs: object) -> object:
        stand_in = _note_question(sys._getframe(1))
        return ask(*args, **kwargs) if stand_in is None else stand_in.answers()[name]

    return answer


class _OverheardVersions(ModuleType):
    hip = property(_overheard("hip", lambda module: vars(module)["hip"]))
    cuda = property(_overheard("cuda", lambda module: vars(module)["cuda"]))


def _note_question(caller: FrameType) -> StandIn | None:
    """Record a question if it is the recipe's, and return who is to answer it. None is this host."""
    if not _listeners or _package(caller) == "torch":
        return None
    if caller.f_code.co_name == "cuda_graphs_supported":  # It only checks a config, as each rank does again.
        return None
    importing = {
        _package(frame) for frame, _ in traceback.walk_stack(caller) if frame.f_code.co_name == "<module>"
    }
    if importing.intersection(_LIBRARIES):
        return None
    questions = _listeners[-1]
    questions.were_asked = True
    questions.were_asked_by_an_import |= bool(importing - {"__main__"})
    return questions.stand_in


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
