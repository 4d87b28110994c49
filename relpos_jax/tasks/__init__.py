"""The table of tasks. A task's module is imported only when a config names it."""

from flax import traverse_util
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax.errors import InputError
from relpos_jax.runs import code
from relpos_jax.tasks.base import Task

TASKS = {
    "translation": "relpos_jax.tasks.translation:Translation",
    "language_model": "relpos_jax.tasks.language_model:LanguageModel",
    "dependency": "relpos_jax.tasks.dependency:Dependency",
    "algorithmic": "relpos_jax.tasks.algorithmic:Algorithmic",
    "classification": "relpos_jax.tasks.classification:Classification",
}


def find(name: str) -> type[Task]:
    """Returns the class for a name in `TASKS`, or for `"package.module:Class"`."""
    if name not in TASKS and ":" not in name:
        raise InputError(
            f"Unknown task {name!r}. Use one of {', '.join(TASKS)}, or package.module:Class."
        )
    found = code.resolve(TASKS.get(name, name), "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"The task {name!r} must be a subclass of relpos_jax.tasks.base.Task.")
    return found


def completed(config: ConfigDict) -> ConfigDict:
    """Adds to a stored config the fields that a user's task has gained, if it is at hand."""
    if not code.may_import(config.task):
        return config
    usual, values = configs.flatten(find(config.task).defaults()), configs.flatten(config.to_dict())
    if usual.keys() <= values.keys():
        return config
    return configs.of_record(traverse_util.unflatten_dict(usual | values, sep="."))
