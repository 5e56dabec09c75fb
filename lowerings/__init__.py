"""Everything in moe_ops that touches Inductor. It is imported as `moe_ops._lowerings`.

From the root of a checkout, `import lowerings` finds this folder too. That gives the same modules, since a second copy
would register every lowering and pass again.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith("lowerings.") and sys.modules.get("lowerings") is sys.modules["moe_ops._lowerings"]
        return ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever stands in `sys.modules` once the module has run.
        sys.modules[module.__name__] = importlib.import_module(f"moe_ops._{module.__name__}")


if __name__ == "lowerings":
    _Alias().exec_module(sys.modules[__name__])
    sys.meta_path.insert(0, _Alias())
