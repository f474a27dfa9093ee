"""Finds the softmaxes in an outline, which need their scores masked and nothing else.

Any further mask would hide attention from the pass that looks for it.
"""

from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import Reduction, reduce_max, reduce_sum
from vktrace.ops.transcendental import exp
from vktrace.transforms.padding.outline import Outline, Step


def softmaxes_in(outline: Outline) -> tuple[dict[int, int], dict[int, int]]:
    """The values that are scores, and those that are powers or weights, each with the axis of its rows.

    With -inf in the scores' padding, the others have 0 there, or else NaN along the whole row.
    """
    producers = {step.first_result: step for step in outline.steps}

    def made_by(value: int, primitive: object) -> Step | None:
        step = producers.get(value)
        return step if step and step.primitive is primitive else None

    def axis_of_total(total: int, reduction: Reduction, x: int) -> int | None:
        """The axis, if `total` is `x` reduced along it and stretched back."""
        reshapes = []
        while (step := producers.get(total)) and step.primitive in (
            views.broadcast_p,
            views.reshape_p,
            ew.stop_gradient,
        ):
            reshapes += [step] if step.primitive is not ew.stop_gradient else []
            total = step.inputs[0]
        if not step or step.primitive is not reduction or step.inputs != (x,):
            return None
        if [each.primitive for each in reshapes] != [views.broadcast_p, views.reshape_p]:
            return None
        axis, *others = dict(step.params)["axes"]
        # Only an axis of length 1 at this place keeps the other axes where they were.
        (kept,), (reduced,), (stretched,) = reshapes[1].shapes, step.shapes, reshapes[0].shapes
        is_in_place = len(kept) == len(reduced) + 1 and kept[axis] == 1 and stretched[axis] != 1
        return axis if is_in_place and not others else None

    scores: dict[int, int] = {}
    weights: dict[int, int] = {}
    powers: dict[int, int] = {}
    for step in outline.steps:
        if step.primitive is exp and (centred := made_by(step.inputs[0], ew.subtract)):
            x, peak = centred.inputs
            if (axis := axis_of_total(peak, reduce_max, x)) is not None and scores.setdefault(
                x, axis
            ) == axis:
                powers[step.first_result] = axis
        elif step.primitive is ew.divide and step.inputs[0] in powers:
            x, total = step.inputs
            if axis_of_total(total, reduce_sum, x) == powers[x]:
                weights[step.first_result] = powers[x]
    return scores, powers | weights
