"""Makes Triton's interpreter faster, and leaves its results as they are."""

import dataclasses
import functools
import inspect
import linecache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

Handle = interpreter.TensorHandle


def _patch_once_per_launch():
    """Every call of a device function patches the whole language again, which takes a quarter of the time."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched, languages = set(), {}

    def patch_once(function):
        module = function.__module__
        if module not in languages:
            values = function.__globals__.values()
            languages[module] = tuple(any(value is each for value in values) for each in (tl, tl.core))
        if languages[module] not in patched:
            patched.add(languages[module])
            return patch(function)

    def launch_afresh(self, *arguments, **keywords):
        patched.clear()
        return launch(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _find_builtins_once():
    """Every launch would search all of the language for them."""

    @functools.cache
    def names_in(owner):
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch(owner, *arguments):
        for name in names_in(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *arguments)

    interpreter._patch_builtin = patch


def _rewrite_once_per_source():
    """Each generated template has its own copy of every helper, and each copy would be parsed and rewritten."""
    rewriter, rewrite = interpreter.FunctionRewriter, interpreter.FunctionRewriter.rewrite_ast
    transform, trees = rewriter._transform_ast, {}

    def keep_tree(self, source):
        self.tree = transform(self, source)
        return self.tree

    def rewrite_once(self):
        code = self.fn.__code__
        lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
        if not lines:
            return rewrite(self)
        start = next(place for place, line in enumerate(lines) if line.lstrip().startswith("def "))
        last = max(line for _, _, line in code.co_lines() if line) - code.co_firstlineno
        # The text holds the signature, and the bytecode the body. Tracebacks lead to the first copy.
        key = "".join(lines[start : last + 1]), code.co_code, repr(code.co_consts), code.co_names
        if key in trees:
            self.filename, tree = trees[key]
            return self._compile_and_exec(tree)
        function = rewrite(self)
        trees[key] = self.filename, self.tree
        return function

    rewriter._transform_ast, rewriter.rewrite_ast = keep_tree, rewrite_once


def _skip_overflow_checks():
    """The interpreter repeats each integer operation in 64 bits, and outside debug mode discards the comparison."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _remember_types():
    """Every value's type and shape are built afresh, which costs more than its arithmetic."""
    build_type, build_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_dtypes = {}, {}, {}

    def build_type_once(self, element, shape):
        key = element.name, *map(tl.core._unwrap_if_constexpr, shape)
        if key not in types:
            build_type(self, element, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def build_tensor_once(self, handle, kind):
        if kind.name not in tensors:
            build_tensor(self, None, kind)
            tensors[kind.name] = vars(self).copy()
        vars(self).update(tensors[kind.name], handle=handle)

    def find_numpy_dtype_once(kind):
        if kind.name not in numpy_dtypes:
            numpy_dtypes[kind.name] = numpy_dtype(kind)
        return numpy_dtypes[kind.name]

    tl.block_type.__init__, tl.tensor.__init__ = build_type_once, build_tensor_once
    interpreter._get_np_dtype = find_numpy_dtype_once


def _quotient(left, right):
    """Rounded towards zero."""
    return (left - np.fmod(left, right)) // right


_FORMULAS = dict(
    add=np.add, sub=np.subtract, mul=np.multiply, truediv=np.divide, floordiv=_quotient, mod=np.fmod,
    lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal, eq=np.equal,
)  # fmt: skip
_FORMULAS |= {"and": np.bitwise_and, "or": np.bitwise_or}
# Operands that numpy promotes as Triton does. Python's types stand for its numbers.
_INTEGERS = ("int32", "int64", int)
_ALIKE = {(left, right) for left in _INTEGERS for right in _INTEGERS}
_ALIKE |= {("fp32", "fp32"), ("fp32", float), ("fp32", int), ("int1", "int1")}


def _formula_for(name, left, right):
    """The operator `name` as a function of two arrays, or None where only the interpreter knows it."""
    kinds = left.dtype.name, right.dtype.name if isinstance(right, tl.tensor) else type(right)
    if left.dtype.is_ptr() and name == "add" and kinds[1] in _INTEGERS:
        width = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda pointers, offsets: pointers + width * np.asarray(offsets).astype(np.uint64)
    if kinds not in _ALIKE or ("int1" in kinds and name not in ("and", "or")):
        return None
    if name == "truediv" and "fp32" not in kinds:
        return None
    formula = _FORMULAS[name.removeprefix("r")]
    return (lambda left, right: formula(right, left)) if name.startswith("r") else formula


class _Shortcut:
    """An operation on operands of known types, whose result's type the interpreter has worked out once."""

    def __init__(self, formula, result):
        self.formula, self.dtype, self.fields = formula, result.handle.dtype, vars(result).copy()
        del self.fields["handle"]

    def __call__(self, left, right):
        handle, result = object.__new__(Handle), object.__new__(tl.tensor)
        handle.data, handle.dtype, handle.attr = self.formula(left, right), self.dtype, {}
        result.__dict__ = {**self.fields, "handle": handle}
        return result

    @classmethod
    def proven(cls, formula, left, right, result):
        """None, unless `formula` gives the very bits of the interpreter's `result`."""
        if formula is None:
            return None
        ours, theirs = formula(left, right), result.handle.data
        same = (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
        return cls(formula, result) if same else None


def _with_shortcuts(name, operator, known):
    """Checking types, casting and broadcasting cost twenty times what a tile's arithmetic does."""

    def call(left, right, **keywords):
        data = left.handle.data
        value = right.value if type(right) is tl.constexpr else right
        if type(value) is tl.tensor:
            other = value.handle.data
            kind = value.type.name, other.dtype
        elif type(value) in (int, float) and -(2**31) <= value < 2**31 and (not value or abs(value) > 1e-30):
            other, kind = value, type(value)
        else:
            return operator(left, right, **keywords)
        key = left.type.name, data.dtype, kind
        if shortcut := known.get(key):
            return shortcut(data, other)
        result = operator(left, right, **keywords)
        if key not in known:
            known[key] = _Shortcut.proven(_formula_for(name, left, value), data, other, result)
        return result

    return call


def _reshape(data, shape):
    return data.reshape(shape)


def _indexing_with_shortcuts(operator, known):
    """Indexing only adds dimensions of size one."""

    def call(tensor, index, **keywords):
        data = tensor.handle.data
        key = tensor.type.name, data.dtype, repr(index)
        shortcut, shape = known.get(key, (None, None))
        if shortcut:
            return shortcut(data, shape)
        result = operator(tensor, index, **keywords)
        shape = result.handle.data.shape
        known[key] = _Shortcut.proven(_reshape, data, shape, result), shape
        return result

    return call


def _take_shortcuts():
    patch = interpreter._patch_attr
    known = {f"__{name}__": {} for name in (*_FORMULAS, "radd", "rsub", "rmul", "getitem")}

    def patch_with_shortcuts(owner, name, member, builder, scope):
        patch(owner, name, member, builder, scope)
        if owner is tl.tensor and name == "__getitem__":
            scope.set_attr(owner, name, _indexing_with_shortcuts(getattr(owner, name), known[name]))
        elif owner is tl.tensor and name in known:
            scope.set_attr(owner, name, _with_shortcuts(name.strip("_"), getattr(owner, name), known[name]))

    interpreter._patch_attr = patch_with_shortcuts


def _skip_needless_broadcasts():
    semantic, broadcast = interpreter.TritonSemantic, interpreter.TritonSemantic.broadcast_impl_value

    def broadcast_if_needed(self, left, right):
        interpreted = self.builder is interpreter.interpreter_builder and left.type.is_block() == right.type.is_block()
        if interpreted and left.handle.data.shape == right.handle.data.shape:
            return left, right
        return broadcast(self, left, right)

    semantic.broadcast_impl_value = broadcast_if_needed


def speed_up():
    _patch_once_per_launch()
    _find_builtins_once()
    _rewrite_once_per_source()
    _skip_overflow_checks()
    _remember_types()
    _take_shortcuts()
    _skip_needless_broadcasts()
