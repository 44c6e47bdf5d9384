"""Pushes a run's model to the Hub when it ends, having checked before training that it can be."""

from dataclasses import dataclass
from pathlib import Path

from tinyds.config.schema import TrainingSettings
from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import TinydsError, UserError
from tinyds.models.folder import config_fields
from tinyds.planning.plan import Plan
from tinyds.publish import hub
from tinyds.publish.export import export, refuse_a_stock_type, refuse_to_publish, scratch_folder
from tinyds.publish.hub import push
from tinyds.runs.run_folder import RunFolder
from tinyds.storage.urls import location_of


@dataclass(frozen=True)
class RunUpload:
    settings: TrainingSettings
    name: str
    repository: str | None  # the full name, if the token has been checked

    @classmethod
    def checked(cls, plan: Plan) -> "RunUpload":
        """Check now, so that a refusal does not come only after training.

        A run that has started is never held up for the Hub, since a requeued job has nobody to start it again. It is
        checked when it is time to upload.
        """
        settings, folder = plan.training, RunFolder(plan.training.output_dir)
        name = settings.hub_model_id or folder.path.resolve().name
        saved = folder.checkpoints.newest_state()
        before = saved.settings if saved else {}
        if before.get("training.push_to_hub") and before.get("training.hub_model_id") == settings.hub_model_id:
            return cls(settings, name, repository=None)
        if not plan.model.is_stock:
            guard = Guard(plan.training.allow, lambda text: None)  # the upload itself says what is allowed
            refuse_a_stock_type(config_fields(plan.model, plan.data.seq_len), guard)
            refuse_to_publish(plan.model.source_files, guard)
        try:
            repository = hub.writable_repository(name, settings.hub_private_repo)
        except TinydsError as error:
            if not saved or isinstance(error, UserError):
                raise
            console.warn("cannot reach the Hub to check your token. Training goes on, and it is checked later.")
            repository = None
        return cls(settings, name, repository)

    def push(self, run: Path) -> None:
        guard, private = Guard(self.settings.allow, console.warn), self.settings.hub_private_repo
        repository = self.repository or hub.writable_repository(self.name, private)
        with scratch_folder(run / "upload") as scratch:
            export(run, scratch / "model", guard, is_for_the_hub=True)
            push(scratch / "model", repository, private, [location_of(run)], guard)
