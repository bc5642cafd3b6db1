"""A large tuple that is handed to compiled code once, and not again at every call."""

from typing import Any, cast

from numba.core import cgutils, types
from numba.experimental import structref
from numba.extending import intrinsic

from dubiety.runtime.jit import cached


@structref.register
class _BoxType(types.StructRef):
    pass


class _Box(structref.StructRefProxy):
    pass


structref.define_proxy(_Box, _BoxType, ["content"])


def boxed(content: tuple[Any, ...]) -> Any:
    """What compiled code reads as ``box.content``. It must return no view of the arrays there.

    Passing a box costs a microsecond, where each `pointer` in a bare tuple costs several. Its
    arrays have no reference counts, whose atomic updates are a tenth of a small model's gradient.
    """
    box = _boxed(content)
    box.owner = content
    return box


@cached()
def _boxed(content: Any) -> Any:
    return _Box(_borrowed(content))


def _typed_borrowing(_: Any, content: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def borrow(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                parts = map(borrow, cast(Any, kind), cgutils.unpack_tuple(builder, value))
                return context.make_tuple(builder, kind, list(parts))
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                array.meminfo = array.meminfo.type(None)
                return array._getvalue()
            context.nrt.incref(builder, kind, value)
            return value

        return borrow(content, arguments[0])

    return content(content), generate


_borrowed: Any = intrinsic(_typed_borrowing)
