"""What each job makes of a hunt: its model or its test, compiled or not, and its judge."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from kbisect.execution.instance import ModelInstance, as_dtype, autocast_of, seed_everything
from kbisect.execution.judging import Judge
from kbisect.execution.onlooker import onlooker_of
from kbisect.model.declaration import Hunt
from kbisect.model.options import Options
from kbisect.process.jobs import Worker
from kbisect.process.messages import Note
from kbisect.process.reporter import Reporter
from kbisect.workloads.hunt_file import compiling
from kbisect.workloads.hunt_file.answers import as_output

Run = Callable[[], object]


class _TestInstance(ModelInstance):
    def seed_call(self) -> None:
        seed_everything(self.hunt.seed)


@dataclasses.dataclass
class Builder:
    hunt: Hunt
    shared: tuple[Any, ...]  # what setup= made
    options: Options

    def model_instance(self) -> ModelInstance:
        return ModelInstance.build(self.hunt, self.shared)

    def eager_instance(self) -> ModelInstance:
        return self.test_instance(False) if self.hunt.test else self.model_instance()

    def compiled(self, model: Any) -> Any:
        if self.hunt.compiles and self.hunt.generate is not None:  # generate calls the model itself
            compiling.compile_parts(model, [""], self.hunt.compile)
            return model
        return compiling.compiled(model, self.hunt.compile)

    def judge(self, worker: Worker) -> Judge:
        uses_suites = self.options.suites or self.options.strict
        judge = Judge.of(worker.reference, self.options, self.hunt.atol, self.hunt.rtol, uses_suites)
        judge.note = lambda text: worker.reporter.send(Note(text))
        judge.onlooker = onlooker_of(worker)
        return judge

    def untouched_instance(self, reporter: Reporter) -> ModelInstance:
        reporter.phase("build")
        instance = self.eager_instance()
        reporter.phase("reference")
        return instance

    def test_instance(self, compile_with: bool | dict[str, Any]) -> ModelInstance:
        test = self.prepared_test(compile_with)
        return _TestInstance(self.hunt, self.shared, lambda: as_output(test()))

    def prepared_test(self, compile_with: bool | dict[str, Any]) -> Run:
        hunt = self.hunt
        assert hunt.test is not None
        if hunt.device:
            torch.set_default_device(hunt.device)
        if dtype := as_dtype(hunt.dtype, "dtype="):
            torch.set_default_dtype(dtype)
        test = compiling.compiled(hunt.test, compile_with)
        seed_everything(hunt.seed)

        def run() -> object:
            with autocast_of(hunt, torch.device(hunt.device or "cpu").type):
                return test(*self.shared)

        return run
