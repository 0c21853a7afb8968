"""Watching a pass run, and writing down what it asks of the GPU as a Python function with no logic left in it.

Each piece of memory is a block, with a tensor `t` and an address `p`. The arguments are the first blocks. Views
vanish into offsets, and scratch that only kernels touch is cut from two pools, one of them zeroed:

    def replay(stream, t0):
        p0 = t0.data_ptr()
        t_zeros = t0.new_zeros(4096, dtype=c2); p_zeros = t_zeros.data_ptr()
        p1 = p_zeros + 0
        t2 = t0.new_empty_strided((8, 64), (64, 1), dtype=c1); p2 = t2.data_ptr()
        c0(8, 1, 1, stream, …, (p0 + 128, 64), p1, p2)
        return t2
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

POOLS = {"new_empty": "empty", "new_empty_strided": "empty", "new_zeros": "zeros", "zeros_like": "zeros"}
ALIGNMENT = 512  # bytes, as from PyTorch's CUDA allocator
MOST_SCRATCH = 2**29  # bytes. A replay frees nothing until it ends, and larger passes keep the GPU busy anyway


@dataclass
class Block:
    number: int
    address: int
    size: int  # in bytes
    layout: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
    pool: str  # that it can be cut from, if it was only allocated
    is_tensor: bool = False  # whether PyTorch or the caller needs it, and not only kernels


def layout_of(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(x.shape), x.stride(), x.dtype


class Recording(TorchDispatchMode):
    """Sees PyTorch's operations by itself, and is told of Triton's launches. Run the pass on its `arguments`."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self.by_storage: WeakKeyDictionary[torch.UntypedStorage, Block] = WeakKeyDictionary()
        self.steps: list[str | Block] = []  # lines of code, and allocations
        self.constants: dict[str, Any] = {}
        self.faithful = True  # until the pass does something that can't be written down
        self.arguments = [self._argument(x) if isinstance(x, Tensor) else x for x in arguments]
        self.given = len(self.blocks)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, pool = op(*args, **(kwargs or {})), POOLS.get(op.overloadpacket.__name__)
        parts = result if isinstance(result, list | tuple) else [result]
        is_old = all(isinstance(x, Tensor) and x.untyped_storage() in self.by_storage for x in parts)
        if is_old and not op._schema.is_mutable:
            return result  # a view
        if not isinstance(result, Tensor):
            self.faithful = False
        elif pool:
            self.steps.append(self._block(result, pool))
        else:
            named = [f"{name}={self._code(x, self._tensor)}" for name, x in (kwargs or {}).items()]
            call = f"{self._constant(op)}({', '.join([self._code(x, self._tensor) for x in args] + named)})"
            self.steps.append(call if is_old else _assignment(self._block(result).number, call))
        return result

    def launched(self, compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        """Call the launcher as `JITFunction.run` ends by doing, with addresses for tensors and no profiler's hooks."""
        if compiled is None:  # by the interpreter
            self.faithful = False
            return
        rest = self._code((compiled.function, compiled.packed_metadata, None, None, None, *arguments), self._address)
        self._constant(compiled)  # which unloads its code when it is collected
        x, y, z = (*grid, 1, 1)[:3]
        self.steps.append(f"{self._constant(compiled.run)}({x}, {y}, {z}, stream, {rest[1:-1]})")

    def function(self, results: Any) -> Callable[..., Any] | None:
        """What takes a stream and the tensors among the arguments, and does it all again."""
        made = self.blocks[self.given :]
        parts = results if isinstance(results, list | tuple) else [results]
        scratch = sum(block.size for block in made) - sum(x.untyped_storage().nbytes() for x in parts)
        ending, sizes = f"return {self._code(results, self._tensor)}", {"empty": 0, "zeros": 0}
        if not self.faithful or scratch > MOST_SCRATCH:
            return None
        body = [step if isinstance(step, str) else self._allocation(step, sizes) for step in self.steps]
        word = self._constant(torch.float32)
        pools = {f"_{pool}": f"t0.new_{pool}({size // 4}, dtype={word})" for pool, size in sizes.items() if size}
        lines = [
            f"def replay(stream, {', '.join(f't{n}' for n in range(self.given))}):",
            *(f"p{n} = t{n}.data_ptr()" for n in range(self.given)),
            *(_assignment(name, call) for name, call in pools.items()),
            *body,
            ending,
        ]
        exec("\n    ".join(lines), self.constants)
        replay: Callable[..., Any] = self.constants.pop("replay")
        return replay

    def _argument(self, x: Tensor) -> Tensor:
        """x with a storage object of its own, since arguments that share memory now may not share it next time."""
        alias = x.new_empty(0).set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())
        self._block(alias)
        return alias

    def _block(self, x: Tensor, pool: str = "") -> Block:
        storage = x.untyped_storage()
        block = self.by_storage[storage] = Block(len(self.blocks), x.data_ptr(), storage.nbytes(), layout_of(x), pool)
        self.blocks.append(block)
        return block

    def _allocation(self, block: Block, sizes: dict[str, int]) -> str:
        if not block.is_tensor:
            start = sizes[block.pool]
            sizes[block.pool] += (block.size // ALIGNMENT + 1) * ALIGNMENT
            return f"p{block.number} = p_{block.pool} + {start}"
        shape, stride, dtype = block.layout
        call = f"t0.new_empty_strided({shape}, {stride}, dtype={self._constant(dtype)})"
        return _assignment(block.number, call + ".zero_()" * (block.pool == "zeros"))

    def _find(self, x: Tensor) -> tuple[Block, int]:
        """Its block, and how many bytes into it x begins."""
        block = self.by_storage.get(x.untyped_storage())
        if block is None:  # neither an argument nor made by the pass
            self.faithful, block = False, self.blocks[0]
        return block, x.data_ptr() - block.address if x.numel() else 0

    def _address(self, x: Tensor) -> str:
        block, offset = self._find(x)
        return f"p{block.number} + {offset}".removesuffix(" + 0") if x.numel() else "0"

    def _tensor(self, x: Tensor) -> str:
        (block, offset), (shape, stride, dtype) = self._find(x), layout_of(x)
        block.is_tensor = True
        self.faithful &= dtype == block.layout[2]
        name = f"t{block.number}"
        if offset == 0 and (shape, stride, dtype) == block.layout:
            return name
        return f"{name}.as_strided({shape}, {stride}, {name}.storage_offset() + {offset // x.itemsize})"

    def _code(self, value: Any, write: Callable[[Tensor], str]) -> str:
        """An expression for the value, in which `write` gives those for tensors."""
        if isinstance(value, Tensor):
            return write(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self._code(item, write)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return repr(value) if value is None or type(value) in (int, bool) else self._constant(value)

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name


def _assignment(block: int | str, call: str) -> str:
    return f"t{block} = {call}; p{block} = t{block}.data_ptr()"
