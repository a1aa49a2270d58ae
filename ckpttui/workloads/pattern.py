"""The benchmark's CUDA process: it fills GPU memory with a pattern, and checks every byte.

It takes orders as `child.Child` gives them.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttui.errors import CkpttuiError
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB
from ckpttui.workloads.child import Child
from ckpttui.workloads.cuda import Cuda

_THREADS = 1 << 20
_LINK_TEST_BYTES = GIB
_LINK_TEST_RUNS = 3

# Word i holds a hash of i and the seed, with a bit set in each byte so that none is zero.
# Of each `period` words (a power of two), only the first `data` hold that, and the rest are zero.
# With `errors` null the kernel writes the words; otherwise it counts those that differ.
PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry pattern(.param .u64 base, .param .u64 words, .param .u64 seed, .param .u64 errors,
                        .param .u64 period, .param .u64 data)
{
    .reg .pred %p;
    .reg .u32 %r<5>;
    .reg .u64 %base, %words, %seed, %errors, %i, %stride, %at, %want, %have, %mask, %data;
    ld.param.u64 %mask, [period];
    sub.u64 %mask, %mask, 1;
    ld.param.u64 %data, [data];
    ld.param.u64 %base, [base];
    ld.param.u64 %words, [words];
    ld.param.u64 %seed, [seed];
    ld.param.u64 %errors, [errors];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mov.u32 %r3, %nctaid.x;
    mad.lo.u32 %r4, %r0, %r1, %r2;
    cvt.u64.u32 %i, %r4;
    mul.wide.u32 %stride, %r1, %r3;
LOOP:
    setp.ge.u64 %p, %i, %words;
    @%p ret;
    add.u64 %want, %i, %seed;
    mul.lo.u64 %want, %want, 0x9E3779B97F4A7C15;
    shr.u64 %have, %want, 29;
    xor.b64 %want, %want, %have;
    or.b64 %want, %want, 0x0101010101010101;
    and.b64 %have, %i, %mask;
    setp.ge.u64 %p, %have, %data;
    @%p mov.u64 %want, 0;
    mad.lo.u64 %at, %i, 8, %base;
    add.u64 %i, %i, %stride;
    setp.eq.u64 %p, %errors, 0;
    @%p st.global.u64 [%at], %want;
    @%p bra LOOP;
    ld.global.u64 %have, [%at];
    setp.ne.u64 %p, %have, %want;
    @%p red.global.max.u32 [%errors], 1;
    bra LOOP;
}
"""


class Workload:
    def __init__(self, size: int, zeros: float, block_size: int | None = None) -> None:
        """`block_size` divides `size`. Without it, the memory is one allocation."""
        self._cuda = Cuda(PTX)
        self._size = block_size or size
        self._blocks = [self._cuda.allocate(self._size) for _ in range(size // self._size)]
        self._memory = self._blocks[0]
        self._differs = self._cuda.allocate(4)
        self._pattern = self._cuda.kernel("pattern", _THREADS)
        self._seed = 0
        period = min(GIB, 1 << size.bit_length() - 1) // 8
        self._layout = (period, round(period * (1 - zeros)))
        self.fill()

    def fill(self) -> None:
        """Writes a new pattern each time, so that a stale image fails the check."""
        self._seed = int.from_bytes(os.urandom(8), "little")
        self._on_each_block(errors=0)

    def is_intact(self) -> bool:
        self._cuda.write_u32(self._differs, 0)
        self._on_each_block(errors=self._differs)
        return self._cuda.read_u32(self._differs) == 0

    def _on_each_block(self, errors: int) -> None:
        words = self._size // 8
        for number, block in enumerate(self._blocks):
            self._pattern(block, words, self._seed + number * words, errors, *self._layout)

    def spoil(self, offset: int) -> None:
        self._cuda.write_u32(self._memory + offset, 0)

    def link_rates(self) -> dict[str, float]:
        size = min(self._size, _LINK_TEST_BYTES)
        pageable = ctypes.create_string_buffer(size)
        hosts = {"pinned": self._cuda.allocate_pinned(size), "pageable": ctypes.addressof(pageable)}
        rates: dict[str, float] = {}
        for kind, host in hosts.items():
            for name, to, source in (("out", host, self._memory), ("in", self._memory, host)):
                for _ in range(_LINK_TEST_RUNS):
                    began = time.perf_counter()
                    self._cuda.copy(to, source, size, to_gpu=name == "in")
                    rate = size / (time.perf_counter() - began)
                    rates[f"{kind}_{name}"] = max(rate, rates.get(f"{kind}_{name}", 0))
        return rates

    def obey(self, order: dict[str, Any]) -> object:
        match order:
            case {"do": "verify"}:
                intact = self.is_intact()
                self.fill()
                return intact
            case {"do": "check"}:
                return self.is_intact()
            case {"do": "spoil", "offset": offset}:
                self.spoil(offset)
            case {"do": "kernel", "seconds": seconds}:
                self._cuda.start_long_kernel(seconds)
            case {"do": "link"}:
                return self.link_rates()
        return None


def start_cuda_workload(
    size: int,
    *,
    zeros: float = 0.0,
    block_size: int | None = None,
    wrapper: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    tag: str = "",
) -> Child:
    """`tag` goes on its command line, for a selector to find."""
    return Child(
        [*wrapper, *python_module("ckpttui.workloads.pattern", *filter(None, [tag]))],
        {"size": size, "zeros": zeros, "block_size": block_size},
        environment,
    )


def main() -> None:
    try:
        workload = Workload(**json.loads(sys.stdin.readline()))
        print(json.dumps({"pid": os.getpid()}), flush=True)
        for line in sys.stdin:
            print(json.dumps(workload.obey(json.loads(line))), flush=True)
    except CkpttuiError as error:
        print(json.dumps({"error": str(error)}), flush=True)
    finally:
        os._exit(0)  # a frozen process would wait for ever in libcuda's exit handler


if __name__ == "__main__":
    main()
