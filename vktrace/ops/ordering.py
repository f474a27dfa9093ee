"""An identity that holds work back."""

from vktrace.core.primitive import Primitive

# after(x, *others) is `x`, but nothing that reads it runs before `others` are computed, and it is never
# merged with other uses of `x`. Without it the compiler would undo a deliberate recomputation.
after: Primitive = Primitive(
    "after",
    infer=lambda x, *others: x,
    numpy=lambda x, *others: x,
    jvp=(lambda tangent, out, *operands: tangent,),
    transpose=(lambda cotangent, out, *operands: cotangent,),
    joint_batch=lambda operands, batched, size: ([after(*operands)], [batched[0]]),
)
