"""Import a user's method, probe or scorer from `module:name`."""

import importlib
import re
import sys
import traceback
import zlib
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from recontext.errors import InputError


def import_reference(reference: str) -> object:
    """Import `reference`, written `module:name`. A file in the working directory precedes an installed module."""
    if ".py:" in reference or not re.fullmatch(r"[\w-]+(\.\w+)*:\w+", reference):
        raise InputError(f"{reference!r} is not module:name. For norms in mine.py, leave out .py: mine:norms.")
    module_name, _, name = reference.partition(":")
    working_directory = Path.cwd()
    if str(working_directory) not in sys.path:
        # The user's module may import its siblings. The entry goes last, so that it shadows no installed library.
        sys.path.append(str(working_directory))
    path = working_directory / f"{module_name}.py"
    try:
        module = _execute_module(path, path.read_bytes()) if path.is_file() else importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {module_name}: {_describe_import_error(error, module_name)}") from error
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{module_name} has no {name!r}. It defines: {', '.join(defined) or 'no function'}.")
    return getattr(module, name)


@cache
def _execute_module(path: Path, source: bytes) -> ModuleType:
    """Execute `source` as the module at `path`. The cache key includes `source`, so an edited file runs again."""
    spec = spec_from_file_location(f"{path.stem}_{zlib.crc32(source):x}", path)
    assert spec is not None
    module = module_from_spec(spec)
    sys.modules[module.__name__] = module  # `dataclasses` looks up a class's module in `sys.modules`
    exec(compile(source, path, "exec"), vars(module))
    return module


def _describe_import_error(error: BaseException, module_name: str) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return f"there is no {module_name}.py in {Path.cwd()}, and no such module is installed."
    module_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    location = f" ({module_frames[0].filename}, line {module_frames[0].lineno})" if module_frames else ""
    return f"{type(error).__name__}: {error}{location}"
