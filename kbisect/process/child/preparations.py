"""The jobs that make a template: each does some slow work once, for all the jobs that are forked from it."""

import os
from abc import abstractmethod
from dataclasses import dataclass, field

from kbisect.process.child import caches, forking, imports
from kbisect.process.jobs import Job, Worker


@dataclass
class Prepared:
    unsafe: str = ""  # why this process cannot be a template. Another may then import these, with these variables
    modules: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class Preparation(Job[Prepared]):
    @abstractmethod
    def prepare(self, worker: Worker) -> None: ...

    def perform(self, worker: Worker) -> Prepared:
        forking.safety.impose()
        self.prepare(worker)
        if reason := forking.why_fork_is_unsafe():
            return Prepared(reason, imports.installed_modules(), forking.safety.environment_at_torch_import)
        return Prepared()


class Load(Preparation):
    def prepare(self, worker: Worker) -> None:
        worker.load()


@dataclass(kw_only=True)
class ImportLibraries(Preparation):
    modules: list[str]
    variables: dict[str, str]

    def prepare(self, worker: Worker) -> None:
        os.environ.update(self.variables)
        imports.import_ahead(self.modules)


@dataclass(kw_only=True)
class WarmUp(Preparation):
    only_compiler: bool
    libraries: list[str] = field(default_factory=list)

    def prepare(self, worker: Worker) -> None:
        if self.libraries:
            caches.import_without_drawing(self.libraries)
        if self.only_compiler or not worker.load().warm_up(worker):
            caches.warm_up()
