"""Which kernels do which job. Tests name the job, so a kernel that is renamed, merged or added changes only this."""

# `Path.assert_ran(job)` needs one of the job's kernels to have run. A name that is not here is a kernel's own.
JOBS = {
    "route": {"place"},
    "activation_gradient": {"activation_backward", "down_backward", "hopper_down_backward"},
    "grouped_mm": {"grouped_mm", "hopper_product"},
    "scaled_wgrad": {"scaled_wgrad", "hopper_wgrad"},
    "up_projection": {"up_projection", "hopper_up_projection"},
    "wgrad": {"wgrad", "hopper_wgrad"},
    "logit_stats": {"logit_stats", "hopper_logit_stats"},
    "split_product": {"split_product", "hopper_split_product"},
}
# What one compiled call of `route` or `route_mask` launches.
ROUTE_TEMPLATES = ["count", "place"]
# The loss's chunk loops launch these themselves, in compiled code too.
LOOP_KERNELS = {"logit_stats", "finish_exps", "logit_grad", "scale_rows"}
# No template holds these, so compiled code calls them.
WARP_SPECIALIZED_LAYER = {"hopper_product", "hopper_up_projection", "hopper_down_backward", "hopper_wgrad"}
WARP_SPECIALIZED = {
    *WARP_SPECIALIZED_LAYER,
    "hopper_logit_stats",
    "hopper_split_product",
}


def kernels_for(job):
    return JOBS.get(job, {job})


def passes_in(launched):
    """How many forward passes of the layer these launches begin, and how many go on to the down product and combine."""
    ups, downs = JOBS["up_projection"], JOBS["grouped_mm"]
    names = [name for name in launched if name in {*ups, *downs, *JOBS["activation_gradient"], "unpermute"}]
    # Backward's first product is followed by the activation's gradient, and not by a combine.
    triples = zip(names, names[1:], names[2:], strict=False)
    whole = [up in ups and down in downs and last == "unpermute" for up, down, last in triples]
    return sum(name in ups for name in names), sum(whole)
