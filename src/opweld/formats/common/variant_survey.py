"""Verifying a model through its variants, so that a fault cannot hide behind a condition.

Each condition that a variant depends on is given both answers. Any other needed value is as
in the call that the survey starts from.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from opweld.dtypes import Array, boolean
from opweld.errors import Error, Unsupported
from opweld.formats.common.branch_coverage import Branches
from opweld.formats.common.imported import Imported
from opweld.ir import Malformed, Module, TensorType
from opweld.opset.interpreter import interpret
from opweld.runtime.image import Description
from opweld.runtime.specialisation import TENTATIVE_ANSWER, Answer, Fault, Specialisation

_MOST_READINGS = 200
_CONDITION = TensorType(boolean, (1,))


@dataclass
class Survey:
    """
    Attributes:
        sound: how many variants passed.
        failures: why others did not, though each of their branches suits some call. An exported
            `squeeze` has such a variant, for the sizes that the model was not made for.
        is_cut_short: whether there were too many to try.
    """

    read: Callable[[Specialisation], Imported]
    tensors: Mapping[str, Array]
    sound: int = 0
    failures: list[Error] = field(default_factory=list)
    is_cut_short: bool = False
    _pending: deque[Specialisation] = field(default_factory=deque)
    _answered: set[tuple[str, Answer]] = field(default_factory=set)
    _readings: int = 0

    def run(self, call: Specialisation) -> None:
        """Raises an error if this call's variant fails, or if a part of the model always does."""
        with Branches().watching() as branches:
            if declared := self._follow(call).declared:
                self._pending.extend(_other_inputs(declared, call))
            while self._pending and self._readings < _MOST_READINGS:
                try:
                    self._follow(self._pending.popleft())
                except Malformed:
                    raise
                except (Unsupported, _Unanswered):
                    continue
                except Error as failure:
                    self.failures.append(failure)
        self.is_cut_short = bool(self._pending)
        branches.verify()

    def _follow(self, specialisation: Specialisation) -> Imported:
        while True:
            self._readings += 1
            imported = self.read(specialisation)
            if not imported.needed_value:
                imported.module.verify()
                self.sound += 1
                return imported
            is_condition = imported.module.outputs[0].type == _CONDITION
            answer = self._answer(imported.module, is_condition)
            if is_condition:
                self._put_off(specialisation, imported.needed_value, answer)
            specialisation = specialisation.with_answer(answer)

    def _answer(self, probe: Module, is_condition: bool) -> Answer:
        try:
            if any(x.name not in self.tensors for x in probe.inputs):
                raise _Unanswered("the inputs are those of another variant")
            (answer,) = interpret(probe, self.tensors).values()
        except Error as error:
            if self.sound and is_condition:
                return (True,)
            if self.sound:
                raise _Unanswered(str(error)) from None
            if probe.output_names[0] != TENTATIVE_ANSWER:
                raise
            return Fault(str(error), error.status)
        return tuple(answer.ravel().tolist())

    def _put_off(self, specialisation: Specialisation, needed_value: str, taken: Answer) -> None:
        """The other answers. A branch that nothing has entered goes before new combinations."""
        for answer in {(True,), (False,)} - {taken}:
            other = specialisation.with_answer(answer)
            is_new = (needed_value, answer) not in self._answered
            (self._pending.appendleft if is_new else self._pending.append)(other)
        self._answered |= {(needed_value, (True,)), (needed_value, (False,))}


class _Unanswered(Error):
    """The call's inputs do not suit a probe of another variant."""


def _other_inputs(declared: Description, call: Specialisation) -> Iterator[Specialisation]:
    """Calls that override every initializer that they may, or differ in one optional input."""
    if (every := tuple(info.name for info in declared.overridable)) != call.overridden:
        yield call._replace(overridden=every)
    for info in declared.inputs:
        ranks = dict(call.ranks or ())
        if info.is_optional and info.is_ranked:
            if ranks.pop(info.name, None) is None:
                ranks[info.name] = (len(info.shape),)
            yield call._replace(ranks=tuple(ranks.items()))
