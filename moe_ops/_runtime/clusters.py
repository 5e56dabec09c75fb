"""Runs a kernel's programs in clusters of two, for which Gluon has no words in Triton 3.6.

The kernel leaves comments in its PTX, each of which asks for the cluster's form of the next such instruction. It must
be right without them too, as it is if Triton's own dispatch launches it.
"""

import hashlib
import re
from typing import Any

from .compat import guarded

# Each comment ends in a register: the mask of the programs that receive a load, or the program whose barrier is meant.
MULTICAST, REMOTE = "// multicast to", "// arrive at"
_LOAD = re.compile(r"(cp\.async\.bulk\.tensor\S+complete_tx::bytes) (.*);")
_ARRIVAL = re.compile(r"(@%p\d+ )?mbarrier\.arrive\.shared::cta\.b64 _, \[(%r\d+)\];")
_BRANCH = re.compile(r"\$L__BB|\bbra\b")


def _rewritten(ptx: str, comment: str, instruction: re.Pattern[str], form: str) -> str:
    start, *pieces = ptx.split(comment)
    for place, piece in enumerate(pieces):
        found = instruction.search(piece)
        assert found and not _BRANCH.search(piece, 0, found.start()), f"no instruction follows {comment!r}"
        replacement = found.expand(form.replace("OPERAND", piece.split(maxsplit=1)[0]))
        pieces[place] = piece[: found.start()] + replacement + piece[found.end() :]
    return comment.join([start, *pieces])


def clustered_ptx(ptx: str) -> str:
    arrival = r"mapa.shared::cluster.u32 far, \2, OPERAND; \1mbarrier.arrive.shared::cluster.b64 _, [far];"
    ptx = _rewritten(ptx, REMOTE, _ARRIVAL, f"{{ .reg .b32 far; {arrival} }}")
    ptx = _rewritten(ptx, MULTICAST, _LOAD, r"\1.multicast::cluster \2, OPERAND;")
    return ptx.replace("\n.reqntid", "\n.explicitcluster\n.reqnctapercluster 2, 1, 1\n.reqntid", 1)


@guarded(lambda compiled: None)
def assemble_for_clusters(compiled: Any) -> None:
    """Replaces the machine code of a kernel that has such comments, before it is loaded."""
    from triton.backends.nvidia.compiler import get_ptx_version_from_options
    from triton.compiler import make_backend
    from triton.runtime.cache import get_cache_manager

    if MULTICAST not in compiled.asm.get("ptx", ""):
        return
    ptx, metadata = clustered_ptx(compiled.asm["ptx"]), compiled.metadata
    cache = get_cache_manager(hashlib.sha256((compiled.hash + ptx).encode()).hexdigest())
    path = cache.get_file("clustered.cubin")
    if path is None:
        # Inductor changes the assembler while a process runs, so cached PTX may name a version newer than this one's.
        version = get_ptx_version_from_options(metadata, metadata.target.arch)
        ptx = re.sub(r"\.version \S+", f".version {version // 10}.{version % 10}", ptx, count=1)
        cubin = make_backend(metadata.target).make_cubin(ptx, {}, metadata, metadata.target.arch)
        path = cache.put(cubin, "clustered.cubin")
    with open(path, "rb") as file:
        compiled.kernel = file.read()
