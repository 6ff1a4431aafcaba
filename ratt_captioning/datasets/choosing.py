"""A user's own choice of tasks and of their order: --tasks and --order."""

import csv
from collections.abc import Collection, Sequence
from pathlib import Path

from ratt_captioning.datasets.tasks import Task, check_task_name
from ratt_captioning.errors import UserError, nearest
from ratt_captioning.files import read_json
from ratt_captioning.text import clean


def in_order(tasks: Sequence[Task], order: str) -> list[Task]:
    """Only the order of learning changes: each task keeps its images, also under the incremental split."""
    by_name = {task.name.casefold(): task for task in tasks}
    names = [clean(name).casefold() for name in next(csv.reader([clean(order)], skipinitialspace=True))]
    if sorted(names) != sorted(by_name):
        raise UserError(f"--order {order}: name each task once; they are {', '.join(task.name for task in tasks)}")
    return [by_name[name] for name in names]


def read_task_file(path: Path, known: Collection[str]) -> dict[str, list[str]]:
    content = read_json(path)
    if not isinstance(content, dict) or not content:
        raise UserError(f'{path} must map task names to categories, as in {{"pets": ["cat", "dog"]}}')
    spelling = {category.casefold(): category for category in known}
    tasks: dict[str, list[str]] = {}
    for name, typed in content.items():
        check_task_name(clean(name), tasks, str(path))
        categories = [typed] if isinstance(typed, str) else typed
        if not (isinstance(categories, list) and categories and all(type(c) is str for c in categories)):
            raise UserError(f"{path}: task {name!r} needs a list of category names")
        for category in categories:
            if clean(category).casefold() not in spelling:
                raise UserError(
                    f"{path}: task {name!r} has the unknown category {category!r}; "
                    f"the nearest are {nearest(category.casefold(), known)}"
                )
        tasks[clean(name)] = [spelling[clean(category).casefold()] for category in categories]
    return tasks
