"""Keeping a trial off remote services: experiment trackers are switched off, and uploads to the Hub are dropped.

Their own variables do most of it. What a script could override in code is held by wrapping the function that it calls.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from .patches import after_import, patch, wrap

# Names a folder for what the trackers keep locally. Where it is set, each Python process switches them off.
FOLDER_VARIABLE = "KBISECT_TRACKERS_OFF"

_TRACKERS = ("wandb", "comet_ml", "neptune", "swanlab", "clearml", "mlflow", "trackio")
_HUB = "huggingface_hub"
_VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "CLEARML_OFFLINE_MODE": "1",
    "CLEARML_CACHE_DIR": "{folder}/clearml",
    "MLFLOW_TRACKING_URI": "file://{folder}/mlflow",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TRACKIO_DIR": "{folder}/trackio",
}
# These variables name something on a server, and are removed.
_DROPPED = (
    *("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI", "MLFLOW_TRACE_STORE_URI", "CLEARML_TASK_ID"),
    *("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL", "TRACKIO_DATASET_ID", "TRACKIO_BUCKET_ID"),
    "TRACKIO_REGISTRY_BUCKET_ID",
)
_HTTP_LIBRARIES = ("requests", "urllib3", "httpx", "httpx2", "httpcore")
_READING_POSTS = ("/paths-info", "/validate-yaml")  # requests to the Hub that change nothing there

_Function = Callable[..., Any]
_suspects = set(_TRACKERS)  # the Hub joins them once an upload has been dropped
_made_repositories: set[str] = set()  # as far as the script knows
_is_installed = False


class SwitchedOffError(RuntimeError):
    """The script needs something from a service that is switched off."""

    def __init__(self, package: str, what: str) -> None:
        super().__init__(f"{what} needs {package}'s server, which kbisect keeps its trials away from")
        self.package = package

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeError, self.args


class _Absent:
    """Stands for what a tracker would have fetched. A script may hold it, but fails for a known reason on use."""

    def __init__(self, package: str, what: str) -> None:
        self._about = package, what

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else SwitchedOffError(*self._about)


def switched_off(environment: dict[str, str], folder: str) -> dict[str, str]:
    """Returns the environment for a process in which the trackers are off."""
    kept = {name: value for name, value in environment.items() if name not in _DROPPED}
    return kept | {name: value.format(folder=folder) for name, value in _VARIABLES.items()} | {FOLDER_VARIABLE: folder}


def switch_off(folder: str) -> None:
    """Switches the trackers off in this process, whether or not they have been imported yet."""
    global _is_installed
    os.environ[FOLDER_VARIABLE] = folder
    _hold_variables()
    if not _is_installed:
        _is_installed = True
        for module, hooks in _HOOKS.items():
            after_import(module, functools.partial(_install, hooks))


def blamed(error: BaseException) -> str:
    """Returns the package whose being switched off may have caused this exception, or "" if there is none."""
    if FOLDER_VARIABLE not in os.environ:
        return ""
    if isinstance(error, SwitchedOffError):
        return error.package
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    passing = (*getattr(sys, "stdlib_module_names", ()), *_HTTP_LIBRARIES, __name__.partition(".")[0])
    packages = [package for name in modules if (package := name.partition(".")[0]) not in passing]
    return packages[-1] if packages and packages[-1] in _suspects else ""


def in_use() -> list[str]:
    """Returns the services that are switched off and that this process has imported or tried to upload to."""
    return sorted(_suspects & sys.modules.keys()) if FOLDER_VARIABLE in os.environ else []


def _hold_variables() -> None:
    wanted = switched_off({}, os.environ[FOLDER_VARIABLE])
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})
    for name in _DROPPED:
        os.environ.pop(name, None)


def _install(hooks: dict[str, _Function], module: ModuleType) -> None:
    """Wraps a module's functions with their hooks. A version that lacks one cannot be called through it either."""
    _hold_variables()
    for dotted, hook in hooks.items():
        kind, _, name = dotted.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        if function := getattr(owner, name, None):
            wrap(owner, name, hook)
            alias: Any = vars(module).get(name)  # the Hub also offers each method of one instance as a function
            if kind and getattr(alias, "__func__", None) is function:
                patch(module, name, getattr(alias.__self__, name))


def _holding(**held: Any) -> _Function:
    """Returns a hook that forces these arguments on a function. `{folder}` in one is the trackers' local folder."""

    def hook(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
        _hold_variables()
        signature, folder = inspect.signature(function), os.environ[FOLDER_VARIABLE]
        bound = signature.bind(*args, **kwargs)
        for name in held.keys() & signature.parameters.keys():
            value = held[name]
            bound.arguments[name] = value.format(folder=folder) if isinstance(value, str) else value
        return function(*bound.args, **bound.kwargs)

    return hook


def _dropped(*args: Any, **kwargs: Any) -> None:
    """Does nothing, in the place of a function."""


def _refused(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    raise SwitchedOffError(function.__module__.partition(".")[0], function.__name__)


def _fetching(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    fetched = function(*args, **kwargs)
    return _Absent("wandb", "An artifact") if fetched is None else fetched


def _uploading(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Sends nothing, and returns the kind of answer that the Hub would have given."""
    _suspects.add(_HUB)
    api, given = sys.modules[f"{_HUB}.hf_api"], inspect.signature(function).bind(*args, **kwargs).arguments
    name = given["repo_id"] if "/" in given["repo_id"] else f"user/{given['repo_id']}"
    url, answer = f"{given['self'].endpoint}/{name}", None
    if function.__name__ == "create_repo":
        _made_repositories.update((name, given["repo_id"]))
        answer = api.RepoUrl(url, endpoint=given["self"].endpoint)
    elif function.__name__ in ("create_commit", "upload_folder", "upload_file"):
        answer = api.CommitInfo(f"{api.constants.ENDPOINT}/{name}/commit/{'0' * 40}", "", "", "0" * 40)
    if not given.get("run_as_future"):
        return answer
    future: Future[Any] = Future()
    future.set_result(answer)
    return future


def _downloading(function: _Function, /, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    """Downloads a file. A repository whose making was dropped counts as empty, and not as missing."""
    errors = sys.modules[f"{_HUB}.errors"]
    try:
        return function(repo_id, *args, **kwargs)
    except errors.RepositoryNotFoundError:
        if repo_id not in _made_repositories:
            raise
        raise errors.EntryNotFoundError(f"{repo_id} has no files") from None


def _only_reading(function: _Function, request: Any) -> Any:
    """Refuses a request that would change something on the Hub, where no other hook has dropped it."""
    url, endpoint = str(request.url), sys.modules[f"{_HUB}.constants"].ENDPOINT
    is_change = request.method not in ("GET", "HEAD") and not any(each in url for each in _READING_POSTS)
    if is_change and url.startswith(f"{endpoint}/api/"):
        raise SwitchedOffError(_HUB, f"{request.method} {request.url.path}")
    return function(request)


_UPLOADS = ("create_repo", "create_commit", "upload_folder", "upload_file", "upload_large_folder", "create_branch")
_STORE_ARGUMENTS = ("resolved_store_uri", "resolved_tracking_uri", "trace_store_uri")
_LOCAL_STORE = dict.fromkeys(_STORE_ARGUMENTS, _VARIABLES["MLFLOW_TRACKING_URI"])
_NO_SERVER = dict.fromkeys(("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url"))
_HOOKS: dict[str, dict[str, _Function]] = {
    "wandb": {"init": _holding(mode="disabled"), "sweep": _refused, "agent": _refused},
    "wandb.sdk.lib.noop_run": {f"NoopRun.{name}": _fetching for name in ("use_artifact", "use_model", "restore")},
    "comet_ml": {"Experiment.__init__": _holding(disabled=True), "start": _holding(online=False)},
    "neptune": {f"{kind}.__init__": _holding(mode="debug") for kind in ("Run", "Model", "ModelVersion", "Project")},
    "swanlab": {"init": _holding(mode="disabled")},
    "clearml": {"Task.set_offline": _dropped},
    "mlflow.tracking._tracking_service.registry": {
        "TrackingStoreRegistry._get_store_with_resolved_uri": _holding(**_LOCAL_STORE)
    },
    "mlflow.tracking._model_registry.registry": {
        "ModelRegistryStoreRegistry._get_store_with_resolved_uri": _holding(**_LOCAL_STORE)
    },
    "mlflow": {"start_run": _holding()},
    "trackio": {"init": _holding(**_NO_SERVER), "Run.alert": _holding(webhook_url=None), "sync": _dropped},
    f"{_HUB}.hf_api": {f"HfApi.{name}": _uploading for name in (*_UPLOADS, "create_tag", "preupload_lfs_files")},
    f"{_HUB}.file_download": {"hf_hub_download": _downloading},
    f"{_HUB}.utils._http": {"hf_request_event_hook": _only_reading},
}
