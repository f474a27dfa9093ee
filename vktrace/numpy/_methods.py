"""Attaches NumPy's operators and methods to tensors."""

from vktrace.core.tensor import Tensor
from vktrace.numpy import _operators as f
from vktrace.ops import elementwise as ew
from vktrace.ops import reductions, views

for name, function in {
    "add": f.add,
    "sub": f.subtract,
    "mul": f.multiply,
    "truediv": f.divide,
    "and": f.bitwise_and,
    "or": f.bitwise_or,
    "matmul": f.matmul,
}.items():
    setattr(Tensor, f"__{name}__", function)
    setattr(Tensor, f"__r{name}__", lambda x, y, function=function: function(y, x))
for name, function in {
    "__eq__": f.equal,
    "__ne__": f.not_equal,
    "__lt__": f.less,
    "__le__": f.less_equal,
    "__gt__": lambda x, y: f.less(y, x),
    "__ge__": lambda x, y: f.less_equal(y, x),
    "__neg__": lambda x: ew.negative(x),
    "__invert__": lambda x: ew.bitwise_not(x),
    "T": property(lambda x: views.transpose(x, range(x.ndim)[::-1])),
    "sum": lambda x: reductions.reduce_sum.over(x, range(x.ndim)),
}.items():
    setattr(Tensor, name, function)
