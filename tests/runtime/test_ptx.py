"""The rewriting of PTX."""

import pytest

from moe_ops._runtime.ptx import MULTICAST, REMOTE, in_clusters

LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
ARRIVAL = "@%p3 mbarrier.arrive.shared::cta.b64 _, [%r9];"


def test_only_the_instruction_after_a_comment_changes():
    load = f"@%p1 {LOAD} [%r1], [%rd1, {{%r2, %r3}}], [%r4];"
    lines = ["", ".reqntid 384", f"{MULTICAST} %rs7", load, load, ARRIVAL, f"{REMOTE} %r5", "bar.sync 2, 128;", ARRIVAL]
    assert in_clusters("\n".join(lines)).splitlines() == [
        "",
        ".explicitcluster",
        ".reqnctapercluster 2, 1, 1",
        *lines[1:3],
        f"@%p1 {LOAD}.multicast::cluster [%r1], [%rd1, {{%r2, %r3}}], [%r4], %rs7;",
        *lines[4:8],
        "{ .reg .b32 far; mapa.shared::cluster.u32 far, %r9, %r5; @%p3 mbarrier.arrive.shared::cluster.b64 _, [far]; }",
    ]


@pytest.mark.parametrize("rest", ["ret;", f"$L__BB0_2:\n{ARRIVAL}", f"@%p1 bra $L__BB0_2;\n{ARRIVAL}"])
def test_a_comment_that_has_lost_its_instruction_is_refused(rest):
    with pytest.raises(AssertionError, match="no instruction follows"):
        in_clusters(f"{REMOTE} %r5\n{rest}")
