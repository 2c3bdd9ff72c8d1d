"""A hunt file at one commit or value: all of its changes are on, whichever it has there."""

import dataclasses
import os

from kbisect.model.changes import Toggle
from kbisect.model.trial import Verdict
from kbisect.process.jobs import RunTrial, Worker
from kbisect.workloads.hunt_file.child import LoadedHunt


class HuntAt(LoadedHunt):
    def trial(self, job: RunTrial, worker: Worker) -> Verdict:
        if job.at:
            if job.at != job.subject:  # the reference ran another version, so this one counts as a change too
                self.hunt = dataclasses.replace(self.hunt, changes=[*self.hunt.changes, Toggle(job.at, lambda: None)])
            changes = self.describe(worker).changes
            job.on = [change.id for change in changes]
            os.environ.update({change.target: change.value for change in changes if change.kind == "env"})
        return super().trial(job, worker)
